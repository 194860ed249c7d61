"""Each test fails when a private part of torch that the package uses moves, or changes its meaning."""

import threading
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import grad
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.tensorboard import SummaryWriter
from torchmetrics import MeanMetric, SumMetric

from amp_recipes.torch_hooks import (
    private_autograd,
    private_compile,
    private_ddp,
    private_ops,
    private_tensors,
    private_threads,
    private_training,
)

aten = torch.ops.aten


class Seen(private_ops.OpObserver):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append((op, private_autograd.running_node(), private_autograd.next_sequence_number()))
        return op(*args, **(kwargs or {}))


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_operators_describe_themselves():
    assert private_ops.written_arguments(aten.add_.Tensor) == ((0, "self"),)
    assert private_ops.written_arguments(aten.view.default) == ()
    assert private_ops.argument_names(aten.add_.Tensor) == ("self", "other", "alpha")
    assert private_ops.op_name(aten.add_.Tensor) == "add_"
    assert private_ops.is_composite(aten.linear.default)
    assert not private_ops.is_composite(aten.native_batch_norm.default)


def test_a_backward_op_leads_to_its_forward_op():
    x = torch.ones(2, requires_grad=True)
    with Seen() as seen:
        x.exp().backward(torch.ones(2))
    number = next(number for op, _, number in seen.ops if op is aten.exp.default)
    node = next(node for op, node, _ in seen.ops if op is aten.mul.Tensor)
    assert private_autograd.sequence_number(node) == number - 1


def test_compiled_code_stays_compiled_under_an_observer():
    graphs = []
    with Seen():
        torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert len(graphs) == 1


def test_saved_tensors_are_found_but_not_recomputed():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

    x = torch.full((1,), 2.0, requires_grad=True)
    results = [x.relu(), Square.apply(x), checkpoint(torch.relu, x, use_reentrant=False), x * 2.5]
    assert [[t.item() for t in private_autograd.saved_tensors(r.grad_fn)] for r in results] == [[2], [2], [], []]


def test_nothing_is_unpacked_where_torch_cannot_tell_whether_a_hook_holds_it(monkeypatch):
    result = checkpoint(torch.relu, torch.ones(1, requires_grad=True), use_reentrant=False)
    monkeypatch.delattr(type(result.grad_fn._raw_saved_result), "unpack_hook")
    assert list(private_autograd.saved_tensors(result.grad_fn)) == []


def test_every_backward_pass_can_be_wrapped():
    entered = []

    @contextmanager
    def context():
        yield entered.append(1)

    x = torch.ones((), requires_grad=True)
    with private_autograd.around_backward(context):
        grad(x * 2, x)
        (x * 2).backward()
    (x * 2).backward()
    assert len(entered) == 2


def test_tensor_helpers():
    x, copy = torch.tensor([1.0, -3e38]), torch.empty(2)
    private_tensors.copy_all([copy], [x])
    assert torch.equal(copy, x)
    assert private_tensors.flatten_all([x[:1], torch.eye(2).half()]).tolist() == [1, 1, 0, 0, 1]
    assert not private_tensors.flatten_all([torch.ones(2, requires_grad=True)]).requires_grad
    assert private_tensors.largest_magnitudes([x])[0] == -x[1]
    assert torch.equal(private_tensors.sparse_values(x.to_sparse()), x)
    assert (private_tensors.is_view(x[0]), private_tensors.is_view(x)) == (True, False)
    before = private_tensors.write_count([copy])
    assert before == private_tensors.write_count([copy]) != private_tensors.write_count([copy.add_(1)])
    assert [private_tensors.is_implicit_zero(t) for t in (x, torch._efficientzerotensor(1))] == [False, True]
    assert not private_tensors.inside_function_transform()
    assert torch.vmap(lambda row: row * private_tensors.inside_function_transform())(x)[0] == 1


def test_module_and_optimizer_helpers():
    norm = nn.BatchNorm1d(2)
    assert list(private_tensors.own_parameters(norm)) == ["weight", "bias"]
    assert private_tensors.own_buffers(norm)["running_var"] is norm.running_var
    assert private_tensors.metric_state_names(SumMetric()) == ["sum_value"]
    assert vars(SumMetric()).keys() >= private_tensors.METRIC_INTERNALS
    fused, plain = (torch.optim.Adam(norm.parameters(), fused=fused) for fused in (True, False))
    assert (private_training.unscales_by_itself(fused), private_training.unscales_by_itself(plain)) == (True, False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_widened_metric_counts_in_fp32_and_keeps_its_network(dtype):
    metric = MeanMetric()
    metric.network = nn.Linear(1, 1)
    metric.register_buffer("table", torch.ones(1))
    metric.to(dtype)
    for module in metric.modules():
        private_tensors.widen_metric_states(module)
    for _ in range(2):
        metric.update(torch.tensor([70001.0, 70002.0]))
        assert metric.compute().item() == 70001.5
        metric.reset()
    assert (metric.network.weight.dtype, metric.table.dtype) == (dtype, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_foreach_ops_compute_as_single_ones_do(dtype):
    values = torch.tensor([1e-3, -0.3, 0.01], dtype=dtype)
    results = [values.clone()]
    private_tensors.multiply_all(results, 70001.0)
    private_tensors.add_all(results, [values])
    assert torch.equal(results[0], values * 70001.0 + values)
    masked, bad = torch.tensor([-torch.inf, 2.0], dtype=dtype), torch.tensor([1.0, torch.nan, 3.0], dtype=dtype)
    assert [str(float(top)) for top in private_tensors.highest_values([masked, bad])] == ["2.0", "nan"]
    assert private_tensors.largest_magnitudes([values], torch.float32)[0].dtype is torch.float32


def test_compiled_modules_are_recognised():
    plain, in_place = nn.Linear(1, 1), nn.Linear(1, 1)
    in_place.compile()
    wrapped, graphed = torch.compile(plain), torch.compile(nn.Linear(1, 1), mode="reduce-overhead")
    assert private_compile.compiled_original(wrapped) is plain
    assert [private_compile.without_compile_wrappers(path) for path, _ in wrapped.named_modules()] == ["", ""]
    assert [bool(private_compile.compiled_callables(m)) for m in (plain, wrapped, in_place)] == [False, True, True]
    by_backend = torch.compile(nn.Linear(1, 1), backend="cudagraphs")
    assert [private_compile.uses_cuda_graphs(module) for module in (wrapped, graphed, by_backend)] == [
        False,
        True,
        True,
    ]


def test_collectives_are_seen_and_counted(process_group):
    before = private_ddp.collectives_so_far()
    with Seen() as seen:
        dist.all_reduce(torch.ones(1))
    assert private_ddp.collectives_so_far() > before
    assert [private_ops.is_collective(op) for op, _, _ in seen.ops] == [False, True]


def test_a_detached_reducer_ignores_backward_passes(process_group):
    def hook(state, bucket):
        raise AssertionError("the reducer is still listening")

    ddp = DistributedDataParallel(nn.Linear(1, 1))
    ddp.register_comm_hook("state", hook)
    assert private_ddp.communication_hooks(ddp) == [(hook, "state")]
    loss = ddp(torch.ones(1)).sum()
    private_ddp.detach_reducer(ddp)
    loss.backward()
    assert ddp.module.bias.grad == 1


@pytest.mark.parametrize("static_graph", [False, True])
def test_a_renewed_reducer_serves_retyped_weights_and_starts_afresh(process_group, static_graph):
    def hook(seen, bucket):
        seen.append(bucket.buffer().dtype)
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    ddp, seen = DistributedDataParallel(nn.Linear(1, 1), static_graph=static_graph), []
    for dtype in (torch.float32, torch.float64):
        ddp.register_comm_hook(seen, hook)
        for _ in range(3):
            ddp(torch.ones(1, dtype=dtype)).sum().backward()
        with torch.no_grad():
            ddp(torch.ones(1, dtype=dtype))
        assert not ddp.require_forward_param_sync
        private_ddp.detach_reducer(ddp)
        assert private_ddp.renew_reducer(ddp.double()) is ddp
        assert ddp.require_forward_param_sync and private_ddp.communication_hooks(ddp) == []
    assert seen == [torch.float32] * 3 + [torch.float64] * 3
    assert ddp.module.bias.grad == 6


def test_the_collectives_before_a_forward_pass_can_be_run_without_it(process_group):
    def collectives(call):
        counts, ddp = [], DistributedDataParallel(nn.BatchNorm1d(1))
        for _ in range(3):
            before = private_ddp.collectives_so_far()
            call(ddp)
            counts.append(private_ddp.collectives_so_far() - before)
            ddp(torch.ones(2, 1)).sum().backward()
        return counts

    expected = collectives(lambda ddp: ddp(torch.ones(2, 1)))
    assert (
        collectives(lambda ddp: private_ddp.communicate_as_before_forward(ddp, buckets=True, buffers=True)) == expected
    )
    assert expected[1] > expected[2] > 0


def test_a_wrapper_shows_whether_it_was_given_to_a_join(process_group):
    ddp = DistributedDataParallel(nn.Linear(1, 1))
    assert not private_ddp.expects_uneven_inputs(ddp)
    ddp.join()
    assert private_ddp.expects_uneven_inputs(ddp)


def test_a_scaler_shows_whether_it_has_been_used():
    scaler = torch.amp.GradScaler("cpu")
    assert not private_training.has_scaled(scaler)
    scaler.scale(torch.ones(()))
    assert private_training.has_scaled(scaler)


def test_a_device_has_its_dispatch_key():
    assert [private_ops.dispatch_key(torch.device(name)) for name in ("cpu", "cuda:1")] == ["CPU", "CUDA"]


def test_a_stamp_changes_with_a_write_and_with_new_memory():
    with torch.inference_mode():
        without_version = torch.zeros(2)
    tensors = [torch.zeros(2), torch.zeros(2), torch.zeros(2), without_version]
    before = private_tensors.stamps(tensors)
    tensors[0][1] = 1
    tensors[1].data = torch.ones(2)
    assert [a == b for a, b in zip(before, private_tensors.stamps(tensors), strict=True)] == [False, False, True, True]


def test_an_observer_that_is_set_aside_sees_nothing():
    class Names(private_ops.OpObserver):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(private_ops.op_name(op))
            return op(*args, **(kwargs or {}))

    seen, x = [], torch.ones(2)
    with Names() as observer:
        with observer.set_aside():
            x.sin()
        x.cos()
    assert seen == ["cos"]


def test_every_way_to_start_a_backward_pass_is_intercepted():
    def handler(call):
        calls.append(call)
        return call.run()

    calls, x, seed = [], torch.ones((), requires_grad=True), torch.tensor(5.0)
    losses = [x * 2, x * 3, x * 4]
    with private_autograd.intercepting_backward(handler):
        losses[0].backward()
        torch.autograd.backward([losses[1]], [seed])
        assert grad(losses[2], x) == (4,)  # imported by its name beforehand
    (x * 1).backward()
    assert [call.accumulates for call in calls] == [True, True, False]
    assert all(call.roots[0] is loss for call, loss in zip(calls, losses, strict=True))
    assert calls[1].gradients[0] is seed
    assert x.grad == 2 + 15 + 1


def test_an_intercepted_backward_pass_runs_only_if_the_handler_runs_it():
    x = torch.ones((), requires_grad=True)
    with pytest.raises(KeyError), private_autograd.intercepting_backward(lambda call: {}["refused"]):
        (x * 2).backward()
    assert x.grad is None
    (x * 3).backward()
    assert x.grad == 3


def test_a_writer_whose_event_files_were_dropped_no_longer_touches_them(tmp_path):
    def full_disk():
        raise OSError("No space left on device (simulated)")

    writer = SummaryWriter(tmp_path)
    files = writer.file_writer
    files.flush = full_disk
    with pytest.raises(OSError):
        writer.close()
    private_training.drop_event_files(writer)
    writer.flush()
    writer.close()
    assert files not in vars(writer).values()
    files.close()


def test_many_tensors_are_cloned_and_asked_for_gradients_in_one_call():
    values = torch.tensor([-0.0, 1e-40, torch.inf])
    (clone,) = private_tensors.clone_all([values])
    assert torch.equal(clone.view(torch.int32), values.view(torch.int32)) and clone.data_ptr() != values.data_ptr()
    assert not private_tensors.any_requires_grad([values, clone])
    assert private_tensors.any_requires_grad([values, clone.requires_grad_()])


def test_a_thread_tells_its_target_its_frame_and_its_cpu_time():
    release = threading.Event()
    thread = threading.Thread(target=release.wait)
    thread.start()
    try:
        assert private_threads.module_of_target(thread) == "threading"
        assert "threading" in [frame.f_globals["__name__"] for frame in private_threads.frames_of_others()]
        assert private_threads.cpu_time(thread.native_id) > 0
    finally:
        release.set()
        thread.join()
