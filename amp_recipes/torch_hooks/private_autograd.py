"""Private API of torch's autograd, and the entry to its backward passes."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from amp_recipes.torch_hooks.kernel_overrides import SharedOverrides
from amp_recipes.torch_hooks.patching import assigned
from amp_recipes.torch_hooks.private_compile import never_compiled

BACKWARD_ENTRY = "_engine_run_backward"  # the Python frame in which every backward pass starts


def next_sequence_number() -> int:
    return torch.autograd._get_sequence_nr()


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def saving_hooks() -> Any:
    """Return the innermost hooks that pack and unpack saved tensors, such as a checkpoint's, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors(node: Node) -> Iterator[Tensor]:
    """Yield what ``node`` keeps for backward, except what a hook holds: unpacking would recompute or fetch it."""
    for name in _saved_names(type(node)):
        with suppress(RuntimeError):  # freed, or changed in place since
            raw = getattr(node, name)
            slots = raw if isinstance(raw, tuple) else (raw,)
            # A pre-release of torch 2.10 may lack `unpack_hook`, and then any slot may have a hook.
            if all(hasattr(slot, "unpack_hook") and slot.unpack_hook is None for slot in slots):
                saved = getattr(node, "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw"))
                for tensor in saved if isinstance(saved, tuple) else (saved,):
                    # A Python number is saved as a tensor, which turns back into a number under a dispatch mode.
                    if tensor is not None and (tensor.dim() > 0 or tensor.requires_grad):
                        yield tensor


class BackwardCall(NamedTuple):
    """A call of ``backward``, which ``accumulates``, or of ``autograd.grad``, which returns the gradients."""

    run: Callable[[], Any]
    roots: Sequence[Tensor]
    gradients: Sequence[Tensor | None]
    accumulates: bool


BackwardHandler = Callable[[BackwardCall], Any]


class _ThreadHandlers(threading.local):
    open: tuple[BackwardHandler, ...] = ()  # the innermost last


_of_thread = _ThreadHandlers()
_of_process: list[BackwardHandler] = []
_OF_PASS = "amp_recipes.backward_handlers"  # a key in the state that autograd hands on to its own threads


@contextmanager
def intercepting_backward(handler: BackwardHandler) -> Iterator[None]:
    """Have ``handler`` take the place of this thread's ``backward`` and ``autograd.grad``, however they were imported.

    That includes the passes that such a pass starts, which on an accelerator run on autograd's own threads.
    """
    outer = _of_thread.open
    with _ENTRY:
        _of_thread.open = (*_open_handlers(), handler)
        try:
            yield
        finally:
            _of_thread.open = outer


@contextmanager
def intercepting_all_threads(handler: BackwardHandler) -> Iterator[None]:
    """Have ``handler`` take the place of every thread's backward passes, below that thread's own handlers."""
    with _ENTRY:
        _of_process.append(handler)
        try:
            yield
        finally:
            _of_process.remove(handler)


def _open_handlers() -> tuple[BackwardHandler, ...]:
    return _of_thread.open or _handlers_of_pass()


def _handlers_of_pass() -> tuple[BackwardHandler, ...]:
    return tuple(torch._C._get_obj_in_tls(_OF_PASS)) if torch._C._is_key_in_tls(_OF_PASS) else ()


@never_compiled  # the caller may be compiled
def _intercept(original: Callable[..., Any], roots: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(original, roots, gradients, *args, **kwargs)
    if handlers := _open_handlers():
        run = functools.partial(_handing_on, handlers, run)
    tensors = [root for root in roots if isinstance(root, Tensor)]  # the others are edges of the graph
    for handler in (*_of_process, *handlers):
        run = functools.partial(handler, BackwardCall(run, tensors, gradients, kwargs["accumulate_grad"]))
    return run()


def _replaced_entry() -> AbstractContextManager[None]:
    original = getattr(torch.autograd, BACKWARD_ENTRY)
    return assigned(torch.autograd, **{BACKWARD_ENTRY: functools.partial(_intercept, original)})


def _handing_on(handlers: tuple[BackwardHandler, ...], run: Callable[[], Any]) -> Any:
    outer = torch._C._get_obj_in_tls(_OF_PASS) if torch._C._is_key_in_tls(_OF_PASS) else []
    handed_on = list(handlers)
    torch._C._stash_obj_in_tls(_OF_PASS, handed_on)
    try:
        return run()
    finally:
        handed_on.clear()  # autograd's threads hold the list a little longer, and its handlers hold the batch
        # A thread that ends with an object there may deadlock, but older releases of torch cannot take one out.
        if outer or not hasattr(torch._C, "_remove_obj_from_tls"):
            torch._C._stash_obj_in_tls(_OF_PASS, outer)
        else:
            torch._C._remove_obj_from_tls(_OF_PASS)


_ENTRY = SharedOverrides(lambda: [_replaced_entry()])  # one replacement for all threads


def around_backward(context: Callable[[], Any]) -> AbstractContextManager[None]:
    """Run this thread's every ``backward`` and ``autograd.grad`` inside ``context()``."""

    def handler(call: BackwardCall) -> Any:
        with context():
            return call.run()

    return intercepting_backward(handler)
