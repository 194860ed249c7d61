"""What torch's dispatcher holds, for tests that nothing is left in it."""

import torch


def registered_ops(key):
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))


def dispatcher_state():
    """Every kernel of one op from each group that the package overrides, and the settings that go with them."""
    ops = ("exp", "cat", "lstm.input", "binary_cross_entropy", "convolution", "mm", "relu", "relu_")
    return (
        [torch._C._dispatch_dump(f"aten::{op}") for op in ops],
        torch.backends.mha.get_fastpath_enabled(),
        torch.compiler.config.cache_key_tag,
    )
