"""What was stored in formats 2 and 3 opens whole: pickles, a plain loop's state and a transformers checkpoint."""

import functools
import pickle
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, CpuFp16, Guard, NumericsError, keep_in_fp32
from tests.divergence import runs
from tests.hosts.lightning_driver import Lightning
from tests.hosts.transformers_driver import Transformers
from tests.loop.loops import adam, batches, train
from tests.toys import Toy, fit, mlp, overflowing_mlp, regression, summary, trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAVED_AT = 3

pytestmark = pytest.mark.parametrize("version", [2, 3])


def pinned_models():
    """Each role that a module can have, and a ``forward`` that is set on the instance, as accelerate sets it."""

    def make():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 2))
        net[0].weight.data.mul_(1e4)
        return net

    pins = {"0": "all", "2": "own"}
    hooked = make()
    hooked[0].forward = functools.partial(nn.Linear.forward, hooked[0])
    return {
        "mixed": keep_in_fp32(make(), pins),
        "half": keep_in_fp32(make(), pins).half(),
        "hooked": keep_in_fp32(hooked, pins),
    }


def plain_run(first, last, state=None):
    model = overflowing_mlp().half()
    optimizer = adam(model)
    with Guard(model, init_scale=1024.0) as guard:
        parts = {"model": model, "optimizer": optimizer, "guard": guard}
        for name in state or ():
            parts[name].load_state_dict(state[name])
        train(guard, model, batches(6, nan_in=[1], dtype=torch.float16)[first:last], optimizer)
        return guard, {name: part.state_dict() for name, part in parts.items()}


def write_fixtures(version):
    """How the committed files were made, each by the code of its format. They are never made again."""

    def without_folders(incidents):
        for incident in incidents:
            incident["source"] = incident["source"] and Path(incident["source"]).name

    torch.save(pinned_models(), FIXTURES / f"pinned_models_v{version}.pt")

    data = runs.batches(38)
    data[2][0][3, 1] = torch.nan
    options = {"on_divergence": "roll_back", "fp32_modules": ["net.0"], "patience": 3}
    run = Lightning(mlp(), make_optimizer=runs.adam, scheduler=runs.spike(23), options=options)
    guard = run.train(data[:36] + runs.with_outlier(data, 36, factor=30.0)[36:]).guard
    del guard.log, guard.log_dict  # the model's
    guard.incidents[:] = [replace(each, source=each.source and Path(each.source).name) for each in guard.incidents]
    incident = guard.incidents[0]
    pickles = {
        "callback": guard,
        "cpu_fp16": CpuFp16(scaler=torch.amp.GradScaler("cpu", init_scale=256.0)),
        "incident": [incident, NumericsError(incident), guard.status],
    }
    for name, value in pickles.items():
        (FIXTURES / f"{name}_v{version}.pickle").write_bytes(pickle.dumps(value))

    _, state = plain_run(0, SAVED_AT)
    without_folders(state["guard"]["incidents"])
    torch.save(state, FIXTURES / f"plain_loop_v{version}.pt")

    for precision, file in (("16-mixed", "scaler.pt"), ("bf16-true", "amp_recipes.pt")):
        folder = FIXTURES / f"transformers_{precision}_v{version}"
        Transformers(overflowing_mlp(), precision=precision).train(regression(nan_in=[1])[:SAVED_AT], save_to=folder)
        (folder / "training_args.bin").unlink()
        state = torch.load(folder / file, weights_only=True)
        without_folders(state.get("amp_recipes", state)["incidents"])
        torch.save(state, folder / file)


def unpickled(name, version=2):
    return pickle.loads((FIXTURES / f"{name}_v{version}.pickle").read_bytes())


@pytest.mark.parametrize("kind", ["mixed", "half", "hooked"])
def test_a_pinned_model_is_still_pinned_and_stays_so_through_a_cast(kind, version):
    stored = torch.load(FIXTURES / f"pinned_models_v{version}.pt", weights_only=False)[kind]
    fresh = pinned_models()[kind]
    x = torch.full((2, 4), 100.0, dtype=torch.float16)
    with torch.autocast("cpu", torch.float16, enabled=kind != "half"):
        assert stored[0](x).abs().max() > 65504
        assert torch.equal(stored(x), fresh(x))
        assert torch.equal(pickle.loads(pickle.dumps(stored))(x), fresh(x))
    assert torch.equal(stored.half()(x), fresh.half()(x))


def test_a_callback_has_its_options_and_its_history(version):
    guard = unpickled("callback", version)
    assert type(guard) is AmpGuard
    assert (guard.fp32_modules, guard.status.rollbacks, guard.loss_is_high) == ({"net.0": "all"}, 1, True)
    assert [incident.cause for incident in guard.incidents] == ["data", "divergence"]
    with pytest.raises(NumericsError, match="3 skipped batches in a row"):
        fit(Toy(mlp(), regression(nan_in=[1, 2, 3])), guard)


def test_the_precision_plugin_trains_with_its_own_scaler(version):
    plugin = unpickled("cpu_fp16", version)
    trainer(plugins=[plugin]).fit(Toy(mlp(), regression(2)))
    assert (type(plugin), plugin.scaler.get_scale()) == (CpuFp16, 256.0)


def test_an_incident_its_error_and_the_status_have_their_fields(version):
    incident, error, status = unpickled("incident", version)
    assert (incident.step, incident.cause, incident.action, incident.batch_index) == (2, "data", "skipped", 2)
    assert (type(error), error.incident, str(error)) == (NumericsError, incident, incident.message)
    assert (status.skipped_batches, status.rollbacks, status.causes["data"]) == (1, 1, 1)
    assert [bool(field) for field in (incident.time, incident.run, incident.advice)] == [version == 3] * 3
    assert incident.to_dict()["figures"] == {}


def test_a_plain_loop_resumes_as_if_unbroken(version):
    guard, resumed = plain_run(SAVED_AT, 6, torch.load(FIXTURES / f"plain_loop_v{version}.pt", weights_only=True))
    unbroken_guard, unbroken = plain_run(0, 6)
    assert summary(guard) == summary(unbroken_guard)
    assert guard.incidents[0].figures.get("limit") == (65504 if version == 3 else None)
    # Another CPU made the first steps, so their last bits may differ.
    torch.testing.assert_close(resumed["guard"]["masters"], unbroken["guard"]["masters"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_a_transformers_checkpoint_resumes_as_if_unbroken(precision, version):
    data = regression(nan_in=[1])
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = shutil.copytree(FIXTURES / f"transformers_{precision}_v{version}", Path(folder, "checkpoint-3"))
        resumed = Transformers(overflowing_mlp(), precision=precision).train(data[SAVED_AT:], resume_from=checkpoint)
    unbroken = Transformers(overflowing_mlp(), precision=precision).train(data)
    assert (resumed.incidents, resumed.pins) == (unbroken.incidents, unbroken.pins)
    torch.testing.assert_close(resumed.net.state_dict(), unbroken.net.state_dict(), rtol=1e-2, atol=1e-3)
