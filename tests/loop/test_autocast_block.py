"""On a CPU, `guard.autocast()` has a GPU's fp16 arithmetic in its block and that block's backward pass alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from amp_recipes import Guard
from amp_recipes.numerics.cpu import half_kernels
from amp_recipes.numerics.cpu.cuda_policy import cpu_fp16


@pytest.fixture
def guard():
    with Guard(nn.Linear(1, 1, device="cpu")) as guard:
        yield guard


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Softplus(), nn.LayerNorm(8), nn.Linear(8, 8), nn.Softmax(-1)).cpu()


def inputs():
    return torch.linspace(-2, 2, 192, device="cpu").reshape(3, 8, 8).requires_grad_()


@torch.no_grad()
def unrelated_results(encoder, model):
    x = inputs()
    results = [encoder(x, src_key_padding_mask=(torch.arange(8, device="cpu") >= 5).expand(3, 8))]
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            y = model(x)
            results += [y, y.pow(2).sum(), F.binary_cross_entropy(y, y), F.pad(y, (1, 1), "reflect"), torch.cat([x, y])]
    return results


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_code_after_the_block_and_in_another_thread_is_unchanged(guard):
    models = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).cpu().eval(), net()
    expected = unrelated_results(*models)
    with guard.autocast(), ThreadPoolExecutor(1) as pool:
        assert models[1](inputs()).dtype == torch.float32
        assert not torch.backends.mha.get_fastpath_enabled()
        meanwhile = pool.submit(unrelated_results, *models).result()
    torch.testing.assert_close([meanwhile, unrelated_results(*models)], [expected] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_one_backward_pass_recomputes_each_checkpoint_by_the_rules_of_its_forward_pass(guard, reentrant):
    def twice_checkpointed(model):
        return checkpoint(lambda x: checkpoint(model, x, use_reentrant=reentrant), inputs(), use_reentrant=reentrant)

    inside, outside, expected_inside, expected_outside = net(), net(), net(), net()
    with cpu_fp16():
        loss = expected_inside(inputs())[..., 0].sum()
        with torch.autocast("cpu", enabled=False):
            loss.backward()
    with torch.autocast("cpu", torch.bfloat16):
        loss = expected_outside(inputs())[..., 0].sum()
    loss.backward()

    with guard.autocast():
        loss = twice_checkpointed(inside)[..., 0].sum()
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss + twice_checkpointed(outside)[..., 0].sum()
    loss.backward()
    assert torch.equal(inside[0].weight.grad, expected_inside[0].weight.grad)
    assert torch.equal(outside[0].weight.grad, expected_outside[0].weight.grad)


def test_first_and_second_derivatives_of_the_block_get_the_fast_kernels_and_others_do_not(guard, monkeypatch):
    def fast_calls_in(work):
        calls.clear()
        work()
        return len(calls)

    calls, in_fp32, model, x = [], half_kernels._in_fp32, net(), inputs()
    monkeypatch.setattr(half_kernels, "_in_fp32", lambda *args: calls.append(1) or in_fp32(*args))
    with guard.autocast():
        loss = model[0](x).sum()
    with torch.autocast("cpu", torch.float16):
        other = model[0](x).sum()
    assert fast_calls_in(other.backward) == 0
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    assert len(calls) == 1
    assert fast_calls_in(slope.sum().backward) == 1


def test_compiled_code_follows_the_rules_of_the_place_where_it_is_called(guard):
    compiled = torch.compile(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).cpu().eval(), backend="aot_eager")
    softmax = torch.compile(net(), backend="aot_eager", dynamic=True)
    with guard.autocast(), torch.no_grad():
        assert (compiled(inputs()).dtype, softmax(inputs()).dtype) == (torch.float32, torch.float32)
    with torch.autocast("cpu", torch.float16), torch.no_grad():
        assert softmax(inputs()).dtype == torch.float16
