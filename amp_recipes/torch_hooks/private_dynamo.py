"""What a hook inside compiled code needs of Dynamo's private API. `test_compiled_evaluation.py` covers it.

Importing Dynamo takes seconds, so import this file only for a model that is compiled.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Have ``function`` become a part of a graph that calls it, and run as plain Python where eager code does."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


@torch.compiler.assume_constant_result
def is_tracing_subgraph() -> bool:
    """Return whether Dynamo is in the body of a checkpoint or a ``cond``, which may change nothing outside it."""
    return InstructionTranslator.current_tx().output.current_tracer.parent is not None
