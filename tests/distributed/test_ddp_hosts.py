"""accelerate and transformers' Trainer on two gloo ranks. The faults are simulated, by bright or NaN images."""

import os
from unittest import mock

import pytest
import torch
from transformers import TrainerCallback

from amp_recipes import attach
from tests.distributed.launching import free_port, run_python, torchrun
from tests.distributed.pair import Pair
from tests.hosts.hugging_face import (
    LLAMA_PIN,
    PROJECTION,
    assert_equal,
    images,
    like_cuda,
    llama,
    logged,
    make_sft_trainer,
    make_trainer,
    texts,
    vit,
)
from tests.hosts.launched import FAULTS, outcome, train

pytestmark = pytest.mark.cpu_only("accelerate does not know the simulated device")

BOTH_HOSTS = pytest.mark.parametrize("framework", ["accelerate", "trainer"])
BOTH_FAULTS = [("precision", "pinned", 0), ("data", "skipped", 1)]


@pytest.fixture(scope="module")
def on_both():
    with Pair() as pair:
        yield lambda scenario, *args, **kwargs: agreed(*pair.run(as_launched, scenario, *args, **kwargs))


def as_launched(rank, scenario, *args, **kwargs):
    with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1"):
        return scenario(*args, **kwargs)


def agreed(first, second):
    assert_equal(first["weights"], second["weights"])
    assert {**first, "weights": None} == {**second, "weights": None}
    assert first["ranks"] == 2 and all(weight.isfinite().all() for weight in first["weights"].values())
    return first


@BOTH_HOSTS
def test_a_healthy_run_equals_the_unguarded_one(on_both, tmp_path, framework):
    guarded = on_both(train, framework, tmp_path, accumulate=2)
    assert guarded["incidents"] == []
    assert_equal(guarded["weights"], on_both(train, framework, tmp_path, accumulate=2, guarded=False)["weights"])


@BOTH_HOSTS
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("half", [False, True], ids=["autocast", "half weights"])
def test_an_overflow_on_one_rank_and_nan_on_the_other_leave_the_ranks_equal(
    on_both, tmp_path, framework, accumulate, half
):
    found = on_both(train, framework, tmp_path, faults=FAULTS, half=half, accumulate=accumulate)
    assert found["incidents"] == BOTH_FAULTS and list(found["pins"]) == [PROJECTION]
    assert not torch.equal(found["weights"]["classifier.weight"].half(), vit().classifier.weight.half())
    folder = tmp_path / "_amp_recipes" if framework == "trainer" else tmp_path
    assert len((folder / "incidents.jsonl").read_text().splitlines()) == 2


def save_on_rank_zero(folder):
    class SavesAlone(TrainerCallback):
        def on_epoch_end(self, arguments, state, control, **_):
            if state.is_world_process_zero:
                trainer.save_model(folder / "epoch")

    with like_cuda():
        guard = attach(trainer := make_trainer(vit(), images(), folder, parts={"callbacks": [SavesAlone()]}))
        trainer.train()
        return outcome(trainer.model, guard)


def test_rank_zero_may_save_alone_after_the_last_update(on_both, tmp_path):
    assert on_both(save_on_rank_zero, tmp_path)["incidents"] == []
    assert (tmp_path / "epoch" / "model.safetensors").exists()


def train_twice_and_evaluate(folder):
    with like_cuda():
        parts = {"eval_dataset": images(bright=[2])}
        arguments = {"fp16": False, "eval_strategy": "steps", "eval_steps": 1}
        guard = attach(trainer := make_trainer(vit().half(), images(), folder, parts=parts, **arguments))
        trainer.train()
        trainer.train()
        return {**outcome(trainer.model, guard), "losses": logged(trainer, "eval_loss")}


def test_a_pin_from_one_ranks_evaluation_reaches_both_and_training_goes_on(on_both, tmp_path):
    found = on_both(train_twice_and_evaluate, tmp_path)
    assert found["incidents"] == [("precision", "pinned", 1)] and len(found["losses"]) == 2


def train_llama(folder, resume_from=None):
    with like_cuda():
        saving = {"save_strategy": "steps", "save_steps": 1}
        guard = attach(trainer := make_trainer(llama(overflows=True).half(), texts(), folder, fp16=False, **saving))
        trainer.train(resume_from_checkpoint=resume_from)
        torch.distributed.barrier()
        return outcome(trainer.model, guard)


def test_a_resumed_run_equals_an_unbroken_one(on_both, tmp_path):
    unbroken = on_both(train_llama, tmp_path)
    resumed = on_both(train_llama, tmp_path, str(tmp_path / "checkpoint-1"))
    assert list(resumed["pins"]) == [LLAMA_PIN] and resumed["incidents"] == unbroken["incidents"]
    assert_equal(resumed["weights"], unbroken["weights"])


def train_sft(folder, fp16):
    with like_cuda():
        guard = attach(trainer := make_sft_trainer(llama(overflows=True), folder, fp16=fp16, eval_on_start=True))
        trainer.train()
        return {**outcome(trainer.model, guard), "log": logged(trainer, "eval_loss") + logged(trainer, "entropy")}


def test_sft_trainer_whose_steps_hold_collectives_is_cured(on_both, tmp_path):
    pytest.importorskip("trl")
    found = on_both(train_sft, tmp_path, fp16=True)
    assert list(found["pins"]) == [LLAMA_PIN]
    assert found["log"] == pytest.approx(on_both(train_sft, tmp_path, fp16=False)["log"], rel=1e-3)


def accelerate_launch(port):
    """Without MPI it starts several processes only for --multi_gpu. The script then chooses the CPU."""
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    return ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--num_machines=1", *address]


@pytest.mark.parametrize(("launcher", "framework"), [(torchrun, "trainer"), (accelerate_launch, "accelerate")])
@pytest.mark.slow
def test_a_real_launch_gives_the_same_run(on_both, tmp_path, launcher, framework):
    run_python(*launcher(free_port()), "-m", "tests.hosts.launched", framework, str(tmp_path))
    found = agreed(*(torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)))
    assert found["incidents"] == BOTH_FAULTS
    assert_equal(found["weights"], on_both(train, framework, tmp_path, faults=FAULTS)["weights"])
