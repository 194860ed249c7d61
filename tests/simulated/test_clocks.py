import pytest
import torch

from tests.simulated import clocks
from tests.simulated.clocks import Clocks

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize(("reads", "idle"), [(False, 0.0), (True, 3.0)])
def test_python_leaves_the_device_idle_only_behind_a_read(reads, idle):
    now = [0.0]
    value = torch.ones(()).to("sim:0")
    with Clocks(python_clock=lambda: now[0]) as timed:
        with timed.standing_for(1.0, 10.0):
            pass
        if reads:
            value.item()
        now[0] += 3.0
        with timed.standing_for(1.0, 10.0):
            pass
    assert (timed.python, timed.reads) == (3.0, reads)
    assert timed.idle == pytest.approx(idle, abs=2 * clocks.TO_START + clocks.A_READ + 1e-9)
