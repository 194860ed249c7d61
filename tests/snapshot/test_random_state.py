import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from amp_recipes.snapshot.random_state import RandomState


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_numpy_is_restored_with_its_spare_normal_number(kind):
    original = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(0))
    try:
        np.random.randn()  # makes two numbers, and keeps one
        state = RandomState(torch.device("cpu"))
        drawn = np.random.randn(3).tolist()
        state.restore()
        assert np.random.randn(3).tolist() == drawn
    finally:
        np.random.set_bit_generator(original)


def test_numpy_replays_after_any_draws_in_between():
    np.random.seed(0)
    draws = {
        "nothing": lambda: None,
        "one normal, which leaves or takes a spare": np.random.standard_normal,
        "a uniform": np.random.rand,
        "a whole round of the twister": lambda: np.random.rand(312).sum(),
    }
    for draw in itertools.chain.from_iterable(itertools.product(draws.values(), repeat=3)):
        state, expected = RandomState(torch.device("cpu")), np.random.get_state()
        draw()
        state.restore()
        np.testing.assert_equal(np.random.get_state(), expected)
        draw()


@pytest.mark.parametrize("works", [False, True], ids=["idle", "drawing"])
def test_a_thread_pool_keeps_the_generators_from_being_rewound_only_if_it_has_run(works):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        time.sleep(0.2)  # until its worker waits again
        state, first = RandomState(), torch.rand(1)
        if works:
            pool.submit(torch.rand, 1).result()
        state.restore()
        assert torch.rand(1).equal(first) is not works
