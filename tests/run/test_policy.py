"""Every rule that picks a remedy, with no model and no Trainer."""

from dataclasses import replace

import pytest

from amp_recipes.diagnosis.outcome import Outcome
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.incident import Cause
from amp_recipes.run.policy import Facts, Policy, Remedy, decide

NAN, RAISED, FINITE = Outcome(bad_result="NaN"), Outcome(error="RuntimeError: no"), Outcome()
BAD_GRADIENTS = Outcome(bad_gradients=("net",))


def found(cause, failure=NAN, **more):
    return Verdict(failure, cause and Cause(cause), ranks=(0,), **more)


OVERFLOW = found("precision", pins={"net": "all"})
REFUSED = replace(OVERFLOW, failure=RAISED)
HIDDEN = replace(OVERFLOW, failure=FINITE)
DATA, DIVERGED = found("data"), found("divergence", FINITE)
USELESS = {"gradients_usable": False}
SCALED = {"scaler_would_go_on": True, **USELESS}
EVALUATING = {"training": False}
NO_PINS = {"may_pin": False}

RULES = {
    "a scale that was too high is lowered": (Verdict(BAD_GRADIENTS, scale=8.0), {}, {}, "LOWER_SCALE"),
    "which is no incident to stop at": (
        Verdict(BAD_GRADIENTS, scale=8.0),
        {},
        {"stop_on_incident": True},
        "LOWER_SCALE",
    ),
    "a bug is raised": (Verdict(RAISED), {}, {}, "RAISE"),
    "so is a lack of memory": (Verdict(Outcome(out_of_memory=True)), {}, {}, "RAISE"),
    "harmless values change nothing": (Verdict(NAN, harmless=("mask",)), {}, {}, "CARRY_ON"),
    "an overflow is pinned": (OVERFLOW, {}, {}, "PIN"),
    "in evaluation too": (OVERFLOW, EVALUATING, {}, "PIN"),
    "up to the share": (OVERFLOW, {"fp32_share": 0.5}, {"max_fp32_share": 0.5}, "PIN"),
    "and not beyond": (OVERFLOW, {"fp32_share": 0.6, **USELESS}, {"max_fp32_share": 0.5}, "SKIP"),
    "nor without the right to": (OVERFLOW, USELESS, NO_PINS, "SKIP"),
    "where a tiny scale may do instead": (replace(OVERFLOW, scale=0.01), {}, NO_PINS, "LOWER_SCALE"),
    "masters may pin what their autocast refuses": (REFUSED, {"has_masters": True}, NO_PINS, "PIN"),
    "but not an overflow": (OVERFLOW, {"has_masters": True, **USELESS}, NO_PINS, "SKIP"),
    "a divergence is reported": (DIVERGED, {}, {}, "TOLERATE"),
    "or stops the run": (DIVERGED, {}, {"on_divergence": "stop"}, "STOP"),
    "or is rolled back": (DIVERGED, {"can_roll_back": True, "rollbacks": 2}, {}, "ROLL_BACK"),
    "a few times": (DIVERGED, {"can_roll_back": True, "rollbacks": 3}, {}, "STOP"),
    "as is an update that writes NaN": (found("optimizer"), {"can_roll_back": True}, {}, "ROLL_BACK"),
    "a sharded model's ranks skip together": (DATA, {**USELESS, "is_sharded": True}, {}, "SKIP_EVERYWHERE"),
    "an evaluation never rolls back": (DIVERGED, {"can_roll_back": True, **EVALUATING}, {}, "TOLERATE"),
    "a transient fault is retried": (found("transient"), {}, {}, "RETRY"),
    "bad weights stop training": (found("state"), {}, {}, "STOP"),
    "so does a bad update": (found("optimizer", FINITE), {}, {}, "STOP"),
    "but evaluation goes on": (found("state"), EVALUATING, {}, "TOLERATE"),
    "unless it has no result": (REFUSED, EVALUATING, NO_PINS, "STOP"),
    "stop_on_incident comes before a cure": (OVERFLOW, {}, {"stop_on_incident": True}, "STOP"),
    "diagnose only explains": (OVERFLOW, EVALUATING, {"only_explains": True}, "EXPLAIN"),
    "a hidden overflow that is not pinned counts": (HIDDEN, {}, NO_PINS, "TOLERATE"),
    "before a skip the gradients are asked about": (DATA, {}, {}, "ASK_GRADIENTS"),
    "usable ones count": (DATA, {"gradients_usable": True}, {}, "TOLERATE"),
    "others are skipped": (DATA, USELESS, {}, "SKIP"),
    "without replays nobody asks": (DATA, {}, {"replay": False}, "SKIP"),
    "a rank that raises takes the others along": (REFUSED, USELESS, NO_PINS, "SKIP_EVERYWHERE"),
    "the ninth skip in a row passes": (DATA, {"skipped_in_a_row": {0: 8}, **USELESS}, {}, "SKIP"),
    "the tenth stops": (DATA, {"skipped_in_a_row": {0: 9}, **USELESS}, {}, "STOP_OUT_OF_PATIENCE"),
    "another rank's count does not matter": (DATA, {"skipped_in_a_row": {1: 9}, **USELESS}, {}, "SKIP"),
    "unless it skips too": (REFUSED, {"skipped_in_a_row": {1: 9}, **USELESS}, NO_PINS, "STOP_OUT_OF_PATIENCE"),
    "a NaN from another rank tries no patience": (found(None), {"skipped_in_a_row": {0: 9}, **USELESS}, {}, "SKIP"),
    "a run that a GradScaler would keep alive gets longer": (DATA, {**SCALED, "skipped_in_a_row": {0: 30}}, {}, "SKIP"),
    "but not for ever": (DATA, {**SCALED, "skipped_in_a_row": {0: 31}}, {}, "STOP_OUT_OF_PATIENCE"),
    "nor beyond the user's patience": (DATA, SCALED, {"patience": 1}, "STOP_OUT_OF_PATIENCE"),
    "an outlier is skipped, and tries no patience": (found("outlier"), {}, {"patience": 1}, "SKIP"),
    "state that was not restored stops training": (OVERFLOW, {"unrestored": True}, {}, "STOP_UNRESTORED"),
    "a rehearsal never stops": (found("state"), {"tuning": True}, {}, "SKIP"),
    "nor runs out of patience": (DATA, {"tuning": True, **USELESS}, {"patience": 1}, "SKIP"),
}


@pytest.mark.parametrize(("verdict", "facts", "policy", "remedy"), RULES.values(), ids=RULES)
def test_the_remedy(verdict, facts, policy, remedy):
    assert decide(verdict, Facts(**facts), Policy(**{"may_pin": True, **policy})) is Remedy[remedy]


def test_the_table_reaches_every_remedy():
    assert {rule[-1] for rule in RULES.values()} == set(Remedy.__members__)
