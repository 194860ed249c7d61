from contextlib import ExitStack

import pytest
import torch

from amp_recipes.torch_hooks.kernel_overrides import SharedOverrides, find_op, wrap_kernel
from tests.dispatcher import dispatcher_state


def relu_of_one():
    return torch.relu(torch.ones(())).item()


def adding(amount, **options):
    return wrap_kernel("aten::relu", "CPU", lambda kernel, x: kernel(x) + amount, **options)


def doubling(**options):
    return wrap_kernel("aten::relu", "CPU", lambda kernel, x: kernel(x) * 2, **options)


def test_a_later_wrapper_goes_outside_unless_it_is_innermost():
    with adding(10), doubling():
        assert relu_of_one() == 22
    with adding(10), doubling(innermost=True):
        assert relu_of_one() == 12


def test_wrappers_may_leave_in_the_order_they_came():
    before = dispatcher_state()
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(adding(10))
        second.enter_context(adding(100))
        first.close()
        assert relu_of_one() == 101
    assert relu_of_one() == 1
    assert dispatcher_state() == before


def test_torchs_kernel_is_back_while_an_exception_and_its_frames_are_still_held():
    before = dispatcher_state()
    with pytest.raises(ZeroDivisionError) as held, wrap_kernel("aten::relu", "CPU", lambda kernel, x: 1 / 0):
        relu_of_one()
    assert held.tb is not None
    assert dispatcher_state() == before


def test_shared_overrides_apply_once_and_last_until_the_outermost_exit():
    shared = SharedOverrides(lambda: [adding(10)])
    with shared:
        with shared:
            assert relu_of_one() == 11
        assert relu_of_one() == 11
    assert relu_of_one() == 1


def test_shared_overrides_that_fail_half_way_leave_nothing():
    before = dispatcher_state()
    shared = SharedOverrides(lambda: [adding(10), wrap_kernel("aten::no_such_op", "CPU", print)])
    with pytest.raises(RuntimeError, match="no_such_op"), shared:
        pass
    assert dispatcher_state() == before


def test_a_wrapper_is_not_compiled_when_eager_code_in_a_compiled_function_reaches_it():
    compiling = []

    def wrapper(kernel, x):
        compiling.append(torch.compiler.is_compiling())
        return kernel(x)

    eager = torch.compiler.disable(lambda x: x.relu(), recursive=False)
    with wrap_kernel("aten::relu", "CPU", wrapper):
        torch.compile(lambda x: eager(x + 1), backend="eager")(torch.ones(2))
    torch.compiler.reset()
    assert compiling == [False]


def test_an_op_that_this_torch_lacks_is_not_found():
    assert find_op("aten::sum.dim_IntList") is torch.ops.aten.sum.dim_IntList
    assert find_op("aten::sum.no_such_overload") is None
    assert find_op("no_such_library::op") is None
