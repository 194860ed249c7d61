"""Runs in fp32 arithmetic, with no Trainer and no guard, that say what a distance from fp32 means."""

import copy

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from benchmarks.zoo.fine_tuning import LEARNING_RATE, Result
from benchmarks.zoo.models import Task


def untrained(task: Task, steps: int, device: str = "cpu") -> Result:
    """A model that never learns: a run must come closer than this for its distance to mean anything."""
    model, batches, loss = _copy(task, device)
    with torch.no_grad():
        losses = [float(loss(model, batch)) for batch in batches]
    return Result([losses[step % len(losses)] for step in range(steps)])


def rounded_weights(task: Task, steps: int, device: str = "cpu", *, halved: bool) -> Result:
    """Textbook master weights, where nothing is fp16 but the values of the weights that a step sees.

    Args:
        halved: Whether the masters start from fp16 values, as they must after ``model.half()``.
    """
    model, batches, loss = _copy(task, device)
    if halved:
        model.half().float()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = [weight.detach().clone() for weight in weights]
    optimizer, result = torch.optim.AdamW(masters, LEARNING_RATE), Result(updates=steps)
    for step in range(steps):
        for weight, master in zip(weights, masters, strict=True):
            weight.data.copy_(master.half())
        value = loss(model, batches[step % len(batches)])
        for master, gradient in zip(masters, torch.autograd.grad(value, weights, allow_unused=True), strict=True):
            master.grad = gradient
        optimizer.step()
        result.losses.append(value.item())
    return result


def _copy(task: Task, device: str) -> Task:
    batches = apply_to_collection(task.batches, Tensor, lambda tensor: tensor.to(device))
    return Task(copy.deepcopy(task.model).to(device), batches, task.loss)
