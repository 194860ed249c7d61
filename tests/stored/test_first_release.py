"""What the first release pickled opens whole."""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, keep_in_fp32
from tests.toys import Toy, fit, overflowing_mlp, regression, summary

FIXTURES = Path(__file__).parents[1] / "fixtures"


def pinned_models():
    """One of each role that a module can have. Under autocast, and with half-precision weights."""

    def make():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 2))
        net[0].weight.data.mul_(1e4)
        return net

    pins = {"0": "all", "2": "own"}
    return {"mixed": keep_in_fp32(make(), pins), "half": keep_in_fp32(make().half(), pins)}


def write_fixtures():
    """How the committed pickles were made, by the first release. They are never made again."""
    torch.save(pinned_models(), FIXTURES / "pinned_models_v1.pt")
    fit(Toy(overflowing_mlp(), regression(nan_in=[2])), guard := AmpGuard(patience=3))
    del guard.log, guard.log_dict  # the model's
    for incident in guard.incidents:
        object.__setattr__(incident, "source", Path(incident.source).name)
    (FIXTURES / "callback_v1.pickle").write_bytes(pickle.dumps(guard))


@pytest.mark.parametrize("kind", ["mixed", "half"])
def test_a_pickled_pinned_model_is_still_pinned(kind):
    stored, fresh = torch.load(FIXTURES / "pinned_models_v1.pt", weights_only=False)[kind], pinned_models()[kind]
    fresh.load_state_dict(stored.state_dict())
    x = torch.full((2, 4), 100.0, dtype=torch.float16)
    with torch.autocast("cpu", torch.float16, enabled=kind == "mixed"):
        assert stored[0](x).abs().max() > 65504
        assert torch.equal(stored(x), fresh(x))
        assert torch.equal(pickle.loads(pickle.dumps(stored))(x), fresh(x))


def test_a_pickled_callback_opens_and_trains():
    """A checkpoint holds one if the model saved its guard among its hyperparameters."""
    guard = pickle.loads((FIXTURES / "callback_v1.pickle").read_bytes())
    assert (guard.fp32_modules, guard.status.skipped_batches) == ({"net.0": "all"}, 1)
    fit(Toy(overflowing_mlp(), regression(nan_in=[4])), guard)
    assert [entry[::3] for entry in summary(guard)] == [(0, "pinned"), (2, "skipped"), (4, "skipped")]
