"""Kinds of fault that the campaign once showed to be misjudged. The device faults here are simulated."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from amp_recipes import AmpGuard, diagnose
from benchmarks.campaign.injection import SimulatedFault
from benchmarks.campaign.plan import Fault, Job, Setup
from benchmarks.campaign.training import train
from tests.toys import DEVICE, Toy, fit, mlp, overflowing_mlp, regression, summary


def transient_incident(net, phase, module, op, *, call=0, batch=2, precision="32-true"):
    model, guard = Toy(net, regression(3)), AmpGuard()
    dtype = torch.float32 if precision == "32-true" else torch.float16
    fault = Fault("transient", phase, module, op, (batch,), dtype=dtype, call=call)
    fit(model, SimulatedFault(fault, model), guard, precision=precision)
    (incident,) = guard.incidents
    assert (incident.cause, incident.phase, incident.action) == ("transient", phase, "retried")
    return incident


def tanh_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def test_a_python_float_in_the_loss_does_not_keep_a_pin_from_being_found():
    model = Toy(overflowing_mlp(), regression(2), loss=lambda toy, batch: toy.net(batch[0]).float().mean() / 1000.0)
    fit(model, guard := AmpGuard())
    assert summary(guard) == [(0, "precision", "net.0", "pinned")]


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_bad_data_is_blamed_on_the_module_that_reads_it_and_not_on_a_cast_of_the_guard(precision):
    fit(Toy(mlp(), regression(3, nan_in=[1])), guard := AmpGuard(), precision=precision)
    assert summary(guard) == [(1, "data", "net.0", "skipped")]
    assert guard.incidents[0].op == "addmm"


def test_a_diagnosis_keeps_the_masters_of_weights_that_a_module_also_holds_in_a_list():
    def trained(batches):
        optimizer = lambda toy: torch.optim.SGD(toy.parameters(), lr=0.1)  # noqa: E731
        model = Toy(mlp(), batches, optimizer=optimizer)
        model.decayed = list(model.net.parameters())
        fit(model, AmpGuard(), precision="bf16-true")
        return model.state_dict()

    dirty = regression(6, nan_in=[1])
    torch.testing.assert_close(trained(dirty), trained(dirty[:1] + dirty[2:]), rtol=0, atol=0)


def test_a_transient_fault_in_a_kept_result_is_named_without_doubt():
    incident = transient_incident(mlp(nn.LayerNorm(16)), "forward", "net.0", "addmm")
    assert incident.module == "net.0"
    assert "same traces" not in incident.message


def test_a_transient_fault_in_a_result_that_is_not_kept_is_among_the_places_listed():
    incident = transient_incident(tanh_mlp(), "forward", "net.2", "addmm")
    assert incident.module == "net.3"
    assert "A fault in 'net.2' would have left the same traces." in incident.message


def test_a_transient_fault_in_one_weight_gradient_is_named_exactly():
    incident = transient_incident(tanh_mlp(), "backward", "net.2", "mm", call=1)
    assert (incident.module, incident.op) == ("net.2", "addmm")
    assert "same traces" not in incident.message


def test_a_transient_fault_that_flows_back_is_not_blamed_on_the_weights_that_it_reaches():
    incident = transient_incident(tanh_mlp(), "backward", "net.3", "tanh_backward")
    assert (incident.module, incident.op) == ("net.3", "tanh")
    assert "'net.4'" in incident.message
    assert "'net.0'" not in incident.message


@pytest.mark.parametrize(("phase", "op"), [("forward", "addmm"), ("backward", "mm")])
def test_a_transient_fault_that_an_audit_witnessed_is_named_exactly(phase, op):
    incident = transient_incident(tanh_mlp(), phase, "net.2", op, batch=0, precision="16-mixed")
    assert incident.module == "net.2"
    assert "same traces" not in incident.message


def kernel_run(architecture, precision, phase, module, op, dtype, spot=0):
    fault = Fault("kernel", phase, module, op, (1,), dtype=dtype, spot=spot)
    result = train(Job(Setup(architecture, precision, batches=2), fault, guarded=True, strikes=True), 0)
    return [(incident.cause, incident.module, incident.action) for incident in result.incidents], result.pins


def test_a_faulty_batch_norm_is_not_taken_for_an_overflow_inside_it():
    incidents, _ = kernel_run("convolutional", "16-mixed", "forward", "net.2.norm", "native_batch_norm", torch.float16)
    assert incidents == [("kernel", "net.2.norm", "pinned")]


def test_a_half_precision_kernel_with_a_wrong_fp32_result_pins_its_own_module():
    norm, weight_gradient = "net.layer.norm1", 1000  # the spot that picks the op's second result
    op = "native_layer_norm_backward"
    incidents, pins = kernel_run("transformer", "bf16-mixed", "backward", norm, op, torch.bfloat16, weight_gradient)
    assert (incidents, pins) == ([("kernel", norm, "pinned")], {norm: "all"})


def test_a_faulty_kernel_that_torch_avoids_under_the_tracer_is_still_located():
    """Attention adds its mask in place, except under a dispatch mode."""
    incidents, _ = kernel_run("transformer", "32-true", "forward", "net.layer.self_attn", "add_.Tensor", torch.float32)
    assert incidents == [("kernel", "net.layer.self_attn", "skipped")]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_batch_whose_labels_are_all_ignored_is_called_that(by_hand):
    net, labels = mlp().to(DEVICE), torch.full((8,), -100, device=DEVICE)

    def step():
        logits = net(torch.ones(8, 4, device=DEVICE))
        if by_hand:
            return F.cross_entropy(logits, labels, reduction="sum") / (labels != -100).sum()
        return F.cross_entropy(logits, labels)

    message = diagnose(net, step).message
    assert "Every label of this batch is ignored" in message
    assert "epsilon" not in message
