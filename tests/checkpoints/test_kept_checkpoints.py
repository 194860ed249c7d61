"""The last checkpoint from before a divergence outlives the rotation of accelerate, Fabric and transformers."""

import lightning as L
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

from amp_recipes import attach
from tests.divergence.runs import adam, batches, spike
from tests.hosts.accelerate_driver import fresh_state
from tests.hosts.driver import squared_error
from tests.hosts.transformers_driver import Model
from tests.toys import mlp

pytestmark = pytest.mark.cpu_only("these hosts know no simulated device")
RUINED_AT, SAVED_EVERY = 10, 4


def loop(guard, net, optimizer, backward, save):
    for step, batch in enumerate(batches(20)):
        optimizer.zero_grad()
        guard.run(lambda batch: backward(squared_error(net, batch)), batch)
        optimizer.param_groups[0]["lr"] = 30.0 if step == RUINED_AT else 0.02
        optimizer.step()
        if (step + 1) % SAVED_EVERY == 0:
            save()


def with_accelerate(folder):
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=1)
    accelerator, net = Accelerator(cpu=True, project_config=project), mlp()
    with attach(accelerator, net) as guard:
        loop(guard, *accelerator.prepare(net, adam(net.parameters())), accelerator.backward, accelerator.save_state)
    kept = folder / "before-divergence" / "checkpoint_1"
    return guard, kept, load_file(kept / "model.safetensors")


def with_fabric(folder):
    fabric, net = L.Fabric(accelerator="cpu"), mlp()
    with attach(fabric, net) as guard:
        model, optimizer = fabric.setup(net, adam(net.parameters()))
        loop(guard, model, optimizer, fabric.backward, lambda: fabric.save(folder / "latest.pt", {"net": model}))
    kept = folder / "before-divergence" / "latest.pt"
    return guard, kept, torch.load(kept, weights_only=True)["net"]


def with_transformers(folder):
    saving = {"save_steps": SAVED_EVERY, "save_total_limit": 1, "max_steps": 20, "remove_unused_columns": False}
    arguments = TrainingArguments(folder, use_cpu=True, per_device_train_batch_size=1, disable_tqdm=True, **saving)
    optimizer = adam((net := mlp()).parameters())
    parts = Model(net, squared_error), arguments, lambda items: {"batch": items[0]}, batches(20)
    trainer = Trainer(*parts, optimizers=(optimizer, spike(RUINED_AT)(optimizer)))
    with attach(trainer) as guard:
        trainer.train()
    kept = folder / "_amp_recipes" / "before-divergence" / "checkpoint-8"
    return guard, kept, load_file(kept / "model.safetensors")


@pytest.mark.parametrize("train", [with_accelerate, with_fabric, with_transformers])
def test_it_survives_and_is_named(train, tmp_path):
    with fresh_state():
        guard, kept, weights = train(tmp_path)
    assert max(float(weight.abs().max()) for weight in weights.values()) < 2
    assert f"The last good checkpoint is {kept}." in guard.incidents[0].message
