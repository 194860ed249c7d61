"""What a hook inside compiled code needs of Dynamo's private API. `test_compiled_evaluation.py` covers it.

Importing Dynamo takes seconds, so import this file only for a model that is compiled.
"""

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator


@torch.compiler.assume_constant_result
def is_tracing_subgraph() -> bool:
    """Return whether Dynamo is in the body of a checkpoint or a ``cond``, which may change nothing outside it."""
    return InstructionTranslator.current_tx().output.current_tracer.parent is not None
