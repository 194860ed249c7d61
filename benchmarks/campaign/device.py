"""A simulated faulty device: it sits in torch's CPU back end, below the guard's tracer.

It tells which module is running by hooks of its own, so what it knows of a fault's place owes nothing to the guard.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp_recipes.torch_hooks.kernel_overrides import wrap_kernel
from amp_recipes.torch_hooks.private_fsdp import local_shard
from benchmarks.campaign.plan import Fault, Phase

# What the four architectures compute with, in either direction. Views, copies and casts are not struck.
OPS = (
    *("addmm", "mm", "bmm", "convolution", "convolution_backward", "max_pool2d_with_indices"),
    *("max_pool2d_with_indices_backward", "native_batch_norm", "native_batch_norm_backward", "native_layer_norm"),
    *("native_layer_norm_backward", "relu", "relu_", "threshold_backward", "gelu", "gelu_backward", "tanh", "tanh_"),
    *("tanh_backward", "sigmoid_", "sigmoid_backward", "add.Tensor", "add_.Tensor", "mul.Tensor", "mul_.Tensor"),
    *("sub.Tensor", "mean.dim", "pow.Tensor_Scalar", "_log_softmax", "_log_softmax_backward_data", "nll_loss_forward"),
    *("nll_loss_backward", "mse_loss", "mse_loss_backward", "_scaled_dot_product_flash_attention_for_cpu"),
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)
Visitor = Callable[[str, Phase, str, list[Tensor]], None]
"""Gets the module, the phase, the op and its results, which it may change."""


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() and value.numel() else []


def _with_tensor_operands(args: tuple[Any, ...]) -> list[Tensor]:
    """The dispatcher hands the 1 of ``x + 1`` to a Python kernel as a number, but takes it back only as a tensor."""
    like = next(arg for arg in args if isinstance(arg, Tensor))
    dtype = torch.float64 if like.dim() and like.is_floating_point() else like.dtype  # so the result keeps its dtype
    return [arg if isinstance(arg, Tensor) else torch.tensor(arg, dtype=dtype) for arg in args]


class _Whereabouts:
    """The innermost module whose own code is running, or whose autograd node is."""

    def __init__(self) -> None:
        self.forward: list[str] = []
        self.backward: str | None = None

    def enter(self, path: str, module: nn.Module, args: Any) -> None:
        if self.forward:
            self._claim(args)
        self.forward.append(path)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._claim(output)
        self.forward.pop()

    def _claim(self, values: Any) -> None:
        """The nodes behind ``values`` that no module has claimed yet are the running module's."""
        pending: list[Any] = [tensor.grad_fn for tensor in _tensors(values)]
        while pending:
            node = pending.pop()
            if node is not None and not hasattr(node, "variable") and "claimed" not in node.metadata:
                node.metadata["claimed"] = True
                node.register_prehook(partial(self._differentiating, self.forward[-1]))
                node.register_hook(partial(self._differentiating, None))
                pending += [parent for parent, _ in node.next_functions]

    def _differentiating(self, path: str | None, *gradients: Any) -> None:
        self.backward = path


@contextmanager
def visiting_results(model: nn.Module, ops: Iterable[str], visit: Visitor) -> Iterator[None]:
    """Show ``visit`` what the kernels of ``ops`` compute for ``model``."""
    where, running = _Whereabouts(), []

    def run(op: str, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running.append(op)
        try:
            result = kernel(*(_with_tensor_operands(args) if op.endswith(".Tensor") else args), **kwargs)
            if len(running) == 1 and (results := _tensors(result)):  # a kernel may call others
                if where.forward:
                    visit(where.forward[-1], "forward", op, results[:1])  # the rest are statistics
                elif where.backward is not None:
                    visit(where.backward, "backward", op, results)
            return result
        finally:
            running.pop()

    with ExitStack() as stack:
        for path, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(where.enter, path)))
            stack.enter_context(module.register_forward_hook(where.leave, always_call=True))
        for op in ops:
            stack.enter_context(wrap_kernel(f"aten::{op}", "CPU", partial(run, op)))
        yield


def corrupt(tensor: Tensor, fault: Fault) -> None:
    """Overwrite one value, without telling autograd. Of a sharded tensor, it is one in this rank's shard."""
    tensor, index, spot = local_shard(tensor), [], fault.spot
    for size in tensor.shape:
        spot, position = divmod(spot, size)
        index.append(position)
    tensor.data[tuple(index)] = float(fault.value)


class SimulatedBadOp:
    """Corrupts one value of an op's result: at every call for the cause ``kernel``, and otherwise once."""

    def __init__(self, fault: Fault) -> None:
        self._fault, self._calls = fault, 0
        self.struck = False

    def __call__(self, module: str, phase: Phase, op: str, results: list[Tensor]) -> None:
        fault = self._fault
        if (module, phase, op, results[0].dtype) == (fault.module, fault.phase, fault.form, fault.dtype):
            if fault.cause == "kernel" or self._calls == fault.call:
                corrupt(results[fault.spot // 1000 % len(results)], fault)
                self.struck = True
            self._calls += 1
