"""What each of two ranks runs under accelerate or the Trainer: `python -m tests.hosts.launched HOST FOLDER`."""

import sys

import torch
import torch.distributed as dist

from amp_recipes import attach
from tests.hosts.hugging_face import images, like_cuda, make_accelerator, make_trainer, run_loop, vit, weights

FAULTS = {"bright": [4], "nan": [10]}  # in the second batch of rank 0, and the third of rank 1


def train(host, folder, *, guarded=True, faults=None, half=False, accumulate=1):
    model, data = vit().half() if half else vit(), images(16, **faults or {})
    with like_cuda():
        if host == "accelerate":
            options = {"gradient_accumulation_steps": accumulate, "project_dir": str(folder)}
            accelerator = make_accelerator("no" if half else "fp16", **options)
            guard = attach(accelerator, model) if guarded else None
            run_loop(accelerator, model, data, guard)
        else:
            trainer = make_trainer(model, data, folder, fp16=not half, gradient_accumulation_steps=accumulate)
            guard = attach(trainer) if guarded else None
            trainer.train()
        return outcome(model, guard)


def outcome(model, guard):
    found = {"weights": weights(model), "ranks": dist.get_world_size()}
    if guard is not None:
        incidents = [(incident.cause.value, incident.action.value, incident.rank) for incident in guard.incidents]
        found |= {"pins": guard.fp32_modules, "incidents": incidents, "scale": guard.scaler.get_scale()}
        guard.close()
    return found


if __name__ == "__main__":
    host, folder = sys.argv[1:]
    torch.save(train(host, folder, faults=FAULTS), f"{folder}/rank{dist.get_rank()}.pt")
    dist.destroy_process_group()
