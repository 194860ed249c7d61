from amp_recipes.diagnosis.outcome import FirstSeen, Outcome, agree
from amp_recipes.tracing.origin import Site


def test_a_value_seen_in_a_forward_pass_outweighs_the_gradients_that_it_spread_to_other_ranks():
    spread = Outcome(rank=0, first_seen=FirstSeen(Site("head"), "NaN", position=1))
    struck = Outcome(rank=1, first_seen=FirstSeen(Site("head"), "inf", "1 of the 4x2 values", position=9))
    assert agree([spread, struck, Outcome(rank=2)]).rank == 1
