"""See each outermost call of a module, which no hook can run a second time. Uses private API of torch's compiler.

It does not import Dynamo, so a program that calls no module pays nothing for it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame

from amp_recipes.torch_hooks.kernel_overrides import SharedOverrides
from amp_recipes.torch_hooks.patching import assigned
from amp_recipes.torch_hooks.private_compile import never_compile_alone

CallHandler = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class _ThisThread(threading.local):
    handler: CallHandler | None = None
    inside = False


_this_thread = _ThisThread()
_of_process: list[CallHandler] = []
_torchs_call = nn.Module.__call__
_RECORDING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


@contextmanager
def intercepting_calls(handler: CallHandler) -> Iterator[None]:
    """Have ``handler`` take the place of this thread's outermost module calls. It makes them by :func:`call_module`."""
    with _ENTRY, assigned(_this_thread, handler=handler, inside=False):
        yield


@contextmanager
def intercepting_all_threads(handler: CallHandler) -> Iterator[None]:
    """Do what :func:`intercepting_calls` does, in every thread that has no handler of its own."""
    with _ENTRY:
        _of_process.append(handler)
        try:
            yield
        finally:
            _of_process.remove(handler)


def inner_calls(inside: bool) -> AbstractContextManager[None]:
    """Say whether this thread's next module calls lie inside another one, and so go to no handler."""
    return assigned(_this_thread, inside=inside)


def call_module(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _torchs_call(module, *args, **kwargs)


def is_transformed() -> bool:
    """Whether this thread's ops are being recorded, batched or run again, so that a second run would spoil that."""
    return bool(
        torch._C._current_autograd_node() is not None
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._get_tracing_state()
        or any(torch._C._get_dispatch_mode(key) is not None for key in _RECORDING_MODES)
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or _this_thread.inside:
        return _torchs_call(module, *args, **kwargs)
    handler = _this_thread.handler or (_of_process[-1] if _of_process else None)
    if handler is None or eval_frame.get_eval_frame_callback():  # inside a compiled function, the handler would be too
        return _torchs_call(module, *args, **kwargs)
    with inner_calls(True):
        return handler(module, args, kwargs)


def _replaced_call() -> AbstractContextManager[None]:
    # Like torch's own `__call__`, ours is no frame to compile: all models would share its few cache entries.
    never_compile_alone(_call, nor_callees=False)
    return assigned(nn.Module, __call__=_call)


_ENTRY = SharedOverrides(lambda: [_replaced_call()])
