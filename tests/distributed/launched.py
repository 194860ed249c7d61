"""A user's script, for `test_launchers.py`: python -m tests.distributed.launched START_METHOD FOLDER"""

import sys
from datetime import timedelta

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy

from amp_recipes import AmpGuard
from amp_recipes.precision.pins.modes import pins_of
from tests.integrations.lightning.models import Net, loader, make_batches, make_trainer

FAULTS = {0: {1: "nan"}, 1: {3: "overflow"}}


class OwnBatches(Net):
    def train_dataloader(self):
        return loader(make_batches(FAULTS[self.global_rank], count=6, seed=self.global_rank))


def save(model, guard, path):
    incidents = [incident.to_dict() for incident in guard.incidents]
    pins = {"pins": guard.fp32_modules, "on the model": pins_of(model)}
    torch.save({"state": model.state_dict(), "incidents": incidents, **pins}, path)


class SaveEachRank(L.Callback):
    def on_fit_end(self, trainer, pl_module):
        save(pl_module, trainer.callbacks[0], f"{trainer.default_root_dir}/rank{trainer.global_rank}.pt")


if __name__ == "__main__":
    start_method, folder = sys.argv[1:]
    strategy = DDPStrategy(start_method=start_method, timeout=timedelta(seconds=120))
    guard, model = AmpGuard(), OwnBatches()
    options = {"devices": 2, "use_distributed_sampler": False, "default_root_dir": folder, "precision": "16-true"}
    trainer = make_trainer(guard, SaveEachRank(), strategy=strategy, **options)
    trainer.fit(model)
    trainer.save_checkpoint(f"{folder}/after.ckpt")
    if trainer.is_global_zero:
        save(model, guard, f"{folder}/main.pt")
