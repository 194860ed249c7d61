"""The three ways of starting two ranks give the same run."""

import pytest
import torch

from amp_recipes import AmpGuard, Incident
from tests.distributed.launched import FAULTS
from tests.distributed.launching import free_port, run_python, torchrun
from tests.distributed.two_ranks import train
from tests.integrations.lightning.models import PIN, assert_same


def launch(launcher, folder):
    port = free_port()
    script = ["-m", "tests.distributed.launched", "spawn" if launcher == "ddp_spawn" else "popen", str(folder)]
    run_python(*(torchrun(port) if launcher == "torchrun" else []), *script, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)


@pytest.mark.parametrize(
    "launcher", ["ddp_spawn", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp", "torchrun"))]
)
@pytest.mark.slow
def test_both_ranks_and_the_main_process_end_with_the_same_weights_pins_and_incidents(pair, tmp_path, launcher):
    launch(launcher, tmp_path)
    assert len((tmp_path / "incidents.jsonl").read_text().splitlines()) == 2
    expected = pair.run(train, AmpGuard, FAULTS, precision="16-true")[0]
    for name in ("rank0", "rank1", "main"):
        saved = torch.load(tmp_path / f"{name}.pt")
        assert_same({key: value.to(expected.state[key].dtype) for key, value in saved["state"].items()}, expected.state)
        assert saved["pins"] == saved["on the model"] == PIN
        assert list(map(Incident.from_dict, saved["incidents"])) == expected.incidents
    after = torch.load(tmp_path / "after.ckpt")
    assert after["amp_recipes"]["fp32_modules"] == PIN
    masters = after["state_dict"]["head.weight"]
    assert not torch.equal(masters, masters.half().float())
