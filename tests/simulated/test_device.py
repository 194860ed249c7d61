"""The simulated device behaves as CUDA does, in the ways that other tests rely on."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests import simulated, toys
from tests.integrations.lightning import models
from tests.toys import DEVICE

pytestmark = pytest.mark.simulated


def on_device(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize("make_trainer", [toys.trainer, models.make_trainer])
@pytest.mark.parametrize(
    ("precision", "dtype"), [("16-mixed", torch.half), ("bf16-mixed", torch.bfloat16), ("bf16-true", torch.bfloat16)]
)
def test_the_tests_trainers_run_on_it(make_trainer, precision, dtype):
    net, seen = toys.mlp(), set()
    net.register_forward_hook(lambda _, __, output: seen.add((str(output.device), output.dtype)))
    make_trainer(precision=precision).fit(toys.Toy(net, toys.regression(2)))
    assert seen == {("sim:0", dtype)}


def test_an_op_refuses_mixed_devices_but_takes_a_number_or_indices_from_the_cpu():
    x = on_device(1.0, 2.0)
    with pytest.raises(RuntimeError, match="on the same device"):
        x + torch.ones(2)
    assert (x * torch.tensor(2.0))[torch.tensor([1])].tolist() == [4.0]


def test_a_move_keeps_a_modules_parameters_and_replaces_its_buffers():
    norm = nn.BatchNorm1d(2)
    weight, mean = norm.weight, norm.running_mean
    norm.to(DEVICE)
    assert norm.weight is weight and weight.device == DEVICE
    assert norm.running_mean is not mean


def test_backward_runs_on_its_own_thread():
    x, threads = on_device(3.0).requires_grad_(), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert x.grad.item() == 6
    assert len(threads) == 1 and threads[0] != threading.get_ident()


def test_it_draws_from_its_own_generator():
    cpu_state, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first, second = torch.rand(4, device=DEVICE), torch.rand(4, device=DEVICE)
    torch.sim.set_rng_state(state)
    assert torch.equal(torch.rand(4, device=DEVICE), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_live_and_peak_bytes_are_counted():
    before = simulated.live_bytes()
    with simulated.counting() as outer:
        torch.empty(1000, device=DEVICE)
        with simulated.counting() as inner:
            kept = torch.empty(100, dtype=torch.half, device=DEVICE)
    assert (outer.peak_bytes, inner.peak_bytes) == (4000, 200)
    assert simulated.live_bytes() - before == kept.nbytes


def test_reads_are_counted_and_launches_are_not():
    x = on_device(1.0, 2.0)
    with simulated.counting() as launches:
        total = (x * x).sum()
    with simulated.counting() as reads:
        total.item(), x.cpu(), x.nonzero()
    assert (launches.reads, reads.reads) == (0, 3)


def test_it_runs_out_of_memory_beyond_its_capacity():
    with simulated.capacity(4000):
        x = torch.ones(1000, device=DEVICE)
        with pytest.raises(torch.OutOfMemoryError):
            x + 1
    assert (x + 1).sum().item() == 2000


def test_fresh_memory_holds_nan():
    assert torch.empty(3, device=DEVICE).isnan().all()


def test_float64_can_be_refused():
    with simulated.no_float64(), pytest.raises(TypeError, match="float64"):
        on_device(1.0).double()
    assert on_device(1.0).double().item() == 1


def test_autocast_follows_cudas_lists():
    x = torch.full((2, 2), 0.5, device=DEVICE)
    with torch.autocast("sim"):
        assert ((x @ x).dtype, x.half().exp().dtype) == (torch.half, torch.float)
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)


@pytest.mark.parametrize(
    "launch",
    [
        lambda: torch.multinomial(on_device(0.5, torch.nan), 1),
        lambda: torch.multinomial(on_device(0.5, torch.nan), 2, replacement=True),
        lambda: F.binary_cross_entropy(on_device(torch.nan), on_device(1.0)),
        lambda: F.binary_cross_entropy(on_device(1.5), on_device(1.0)),
        lambda: F.binary_cross_entropy(on_device(0.5), on_device(2.0)),
        lambda: F.embedding(on_device(1), on_device([1.0])),
        lambda: F.cross_entropy(on_device([1.0]), on_device(1)),
        lambda: on_device(1.0)[on_device(1)],
        lambda: on_device(1.0).gather(0, on_device(1)),
        lambda: on_device(1.0).scatter(0, on_device(1), 0.0),
        lambda: torch._assert_async(on_device(False)),
    ],
)
def test_a_bad_value_is_a_device_side_assert_that_loses_the_device(launch):
    x = on_device(1.0)
    for use in (launch, x.item, x.cpu, x.exp):
        with pytest.raises(torch.AcceleratorError, match="device-side assert"):
            use()
    assert simulated.is_lost()


def test_a_bad_shape_is_an_ordinary_error():
    with pytest.raises(RuntimeError, match="without replacement"):
        torch.multinomial(on_device(0.5, 0.5), 3)
    assert not simulated.is_lost()


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.1}])
def test_attention_and_its_gradients_agree_with_the_cpus(options):
    def attend(inputs):
        output = F.scaled_dot_product_attention(*inputs.requires_grad_(), **options)
        return output.cpu(), torch.autograd.grad(output.square().sum(), inputs)[0].cpu()

    inputs = torch.randn(3, 1, 2, 5, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(attend(inputs.to(DEVICE)), attend(inputs))


def test_attention_pads_its_logsumexp_with_inf():
    x = torch.ones(1, 1, 33, 4, device=DEVICE, requires_grad=True)
    output = F.scaled_dot_product_attention(x, x, x)
    assert output.grad_fn._saved_log_sumexp.isposinf().flatten().tolist() == [False] * 33 + [True] * 31
