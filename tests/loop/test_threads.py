"""What a guard or `diagnose` does in one thread is not felt in another."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_recipes import Guard, diagnose
from amp_recipes.precision.pins.tf32 import allows_tf32, without_tf32
from amp_recipes.torch_hooks import private_autograd
from amp_recipes.torch_hooks.process_settings import without_compiling, without_warnings

PATIENCE = 60  # seconds


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(PATIENCE)


def one_update(*, guarded, meanwhile=lambda: None):
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with Guard(model) if guarded else nullcontext() as guard:
        scaler = guard.scaler if guarded else torch.amp.GradScaler(model.weight.device.type)

        def step():
            meanwhile()
            scaler.scale(model(torch.ones(2)).sum() / 4).backward()

        guard.run(step) if guarded else step()
        scaler.step(optimizer)
        scaler.update()
    return model.weight.flatten().tolist()


def test_steps_that_overlap_in_two_threads_each_see_their_own_backward_pass():
    entry = getattr(torch.autograd, private_autograd.BACKWARD_ENTRY)
    first_began, second_began, first_ended = threading.Event(), threading.Event(), threading.Event()

    def first():
        try:
            return one_update(guarded=True, meanwhile=lambda: (first_began.set(), second_began.wait(PATIENCE)))
        finally:
            first_ended.set()

    def second():
        first_began.wait(PATIENCE)
        return one_update(guarded=True, meanwhile=lambda: (second_began.set(), first_ended.wait(PATIENCE)))

    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(first), pool.submit(second)]
        assert [run.result(PATIENCE) for run in runs] == [[0.75, 0.75]] * 2
    assert getattr(torch.autograd, private_autograd.BACKWARD_ENTRY) is entry


def test_a_handler_sees_the_passes_nested_in_its_own_and_none_of_another_thread():
    def handler(call):
        threads.append(threading.get_ident())
        return call.run()

    def deeply_nested(x, depth):
        return x * 2 if depth == 0 else checkpoint(deeply_nested, x, depth - 1, use_reentrant=True)

    threads, x = [], torch.ones((), requires_grad=True)
    with private_autograd.intercepting_backward(handler):
        in_another_thread(lambda: (x * 2).backward())
        assert threads == []
        deeply_nested(x, 64).backward()  # beyond 60, autograd moves to a thread of its own on a CPU too
    assert len(threads) == 65
    assert len(set(threads)) > 1


def test_another_thread_scales_and_steps_during_a_diagnosis():
    model, seen = nn.Linear(2, 1), []

    def elsewhere():
        return torch.amp.GradScaler("cpu").scale(torch.ones((), device="cpu")).item(), one_update(guarded=False)

    def step():
        seen.append(in_another_thread(elsewhere) == (65536, [0.75, 0.75]))
        with torch.autocast(model.weight.device.type, torch.bfloat16):
            return model(torch.ones(2)).sum()

    diagnose(model, step)
    assert seen[0]


def test_only_the_quiet_thread_loses_its_warnings():
    with warnings.catch_warnings(record=True, action="always") as caught:
        filters = list(warnings.filters)
        with without_warnings():
            warnings.warn("quiet", stacklevel=1)
            in_another_thread(lambda: warnings.warn("elsewhere", stacklevel=1))
        warnings.warn("afterwards", stacklevel=1)
        assert warnings.filters == filters
    assert [str(warning.message) for warning in caught] == ["elsewhere", "afterwards"]


def test_compiling_resumes_when_the_last_of_two_overlapping_replays_ends():
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    first, second = ExitStack(), ExitStack()
    first.enter_context(without_compiling())
    second.enter_context(without_compiling())
    first.close()
    assert not is_compiled(torch.zeros(()))
    second.close()
    assert is_compiled(torch.zeros(()))


def test_tf32_stays_off_until_the_last_of_two_overlapping_steps_ends():
    first, second = ExitStack(), ExitStack()
    assert allows_tf32("cuda")  # cuDNN's default
    first.enter_context(without_tf32("cuda"))
    second.enter_context(without_tf32("cuda"))
    first.close()
    assert not allows_tf32("cuda")
    second.close()
    assert allows_tf32("cuda")
