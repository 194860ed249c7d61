"""Loops that know nothing of the guard."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_recipes import Guard, NumericsError, load_pins
from amp_recipes.precision.pins.modes import pins_of
from amp_recipes.reporting import read_incidents
from amp_recipes.reporting.page.folder import read_folder
from amp_recipes.reporting.page.verdict import verdict_on
from tests.toys import DEVICE

KIND = torch.device(DEVICE).type


def network(gain=1.0, middle=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), middle or nn.Dropout(0.1), nn.Linear(8, 4))
    model[0].weight.data *= gain
    return model.to(DEVICE)


def batches(count=5):
    generator = torch.Generator().manual_seed(1)
    return [tuple(torch.randn(16, n, generator=generator).to(DEVICE) for n in (8, 4)) for _ in range(count)]


def train(model, data=None, *, loss_of=nn.functional.mse_loss, amp=True, scale=None, optimizer=None, call=None):
    optimizer = (optimizer or partial(torch.optim.SGD, lr=0.05, momentum=0.9))(model.parameters())
    scaler = torch.amp.GradScaler(KIND, init_scale=scale or 1.0, enabled=scale is not None)
    losses = []
    for x, y in data or batches():
        optimizer.zero_grad()
        with torch.autocast(KIND, torch.float16, enabled=amp):
            loss = loss_of((call or model)(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


def is_finite(model):
    return all(value.isfinite().all() for value in model.state_dict().values())


def same_state(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(8, 8), nn.Dropout())

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


@pytest.mark.parametrize("kind", ["plain", "routine overflows", "checkpointed", "checkpointed whole", "compiled"])
def test_a_healthy_loop_is_unchanged_and_leaves_no_files(kind, launched, tmp_path, capsys):
    if kind == "compiled" and KIND != "cpu":
        pytest.skip("the compiler's back end is the CPU's")

    def program():
        torch.compiler.reset()
        torch.manual_seed(0)
        model = network(middle=Checkpointed() if kind == "checkpointed" else None)
        calls = {
            "checkpointed whole": lambda: partial(checkpoint, model, use_reentrant=False),
            "compiled": lambda: torch.compile(model, backend="aot_eager"),
        }
        scale = 2.0**24 if kind == "routine overflows" else 16.0
        return model, train(model, batches(10), scale=scale, call=calls.get(kind, lambda: model)())

    expected, expected_losses = program()
    (model, losses), incidents = launched(program, log_dir=None)
    assert losses == expected_losses and same_state(model, expected) and not same_state(model, network())
    assert not incidents and not list(tmp_path.iterdir()) and "amp-recipes" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.cpu_only("the compiler's back end is the CPU's")
def test_a_healthy_loop_with_loader_workers_inductor_and_checkpoints_is_unchanged(launched):
    def program():
        torch.compiler.reset()
        torch.manual_seed(0)
        model = network(middle=Checkpointed())
        samples = torch.utils.data.TensorDataset(*map(torch.cat, zip(*batches(10), strict=True)))
        loader = torch.utils.data.DataLoader(samples, 16, shuffle=True, num_workers=2, collate_fn=with_noise)
        return model, train(model, loader, scale=16.0, call=torch.compile(model))

    expected, expected_losses = program()
    (model, losses), incidents = launched(program)
    assert (losses, incidents) == (expected_losses, []) and same_state(model, expected)


def with_noise(samples):
    x, y = torch.utils.data.default_collate(samples)
    return nn.Dropout(0.2)(x), y


@pytest.mark.parametrize("scale", [None, 16.0])
def test_a_named_folder_gets_the_unscaled_losses_and_the_pins_for_the_report(scale, launched, tmp_path):
    model = network(1e5)
    losses, _ = launched(lambda: train(model, batches(3), scale=scale))
    (run,), _ = read_folder(str(tmp_path))
    assert [point[2] for point in run.parts[0].losses] == pytest.approx(losses)
    assert verdict_on(run).code == 'amp_recipes.keep_in_fp32(model, ["0"])'


@pytest.mark.parametrize("scale", [None, 16.0])
def test_a_forward_overflow_is_cured_in_the_same_call(scale, launched, tmp_path, capsys):
    expected = train(reference := network(1e5), amp=False)
    model = network(1e5)
    losses, (incident,) = launched(lambda: train(model, scale=scale))
    assert losses == pytest.approx(expected, rel=0.01)
    assert model[1].num_batches_tracked == reference[1].num_batches_tracked and is_finite(model)
    assert (incident.cause, incident.module, incident.action) == ("precision", "0", "pinned")
    assert read_incidents(tmp_path / "log") == [incident]
    out, err = capsys.readouterr()
    assert not out and f"load_pins(model, {str(tmp_path / 'log' / 'model')!r})" in err
    assert pins_of(load_pins(network(), tmp_path / "log" / "model")) == {"0": "all"}


@pytest.mark.parametrize("field", [0, 1])
def test_nan_in_the_data_reaches_neither_weights_nor_statistics(field, launched):
    data = batches()
    data[2][field][0, 0] = torch.nan
    model = network()
    losses, incidents = launched(lambda: train(model, data))
    assert is_finite(model) and [loss == loss for loss in losses] == [True, True, False, True, True]
    assert [(incident.step, incident.cause) for incident in incidents] == [(2, ["data", "unknown"][field])]


def test_an_overflow_in_the_loss_is_explained_and_cured_for_the_steps_that_follow(launched):
    def loss_of(output, y):
        return ((output * 300) @ (output * 300).T).mean() * 1e-6 + (output - y).square().mean()

    model = network()
    losses, (first, second) = launched(lambda: train(model, batches(6), loss_of=loss_of))
    assert (first.action, second.action, second.cause, second.op) == ("reported", "pinned", "precision", "mm")
    assert second.source == f"{__file__}:{loss_of.__code__.co_firstlineno + 1}"
    assert is_finite(model) and torch.tensor(losses[2:]).isfinite().all() and not model[3].bias.equal(network()[3].bias)


class Steep(nn.Module):
    """Its result is small, but the gradient inside it is too large for fp16."""

    def forward(self, x):
        return x / 512 * 512


class Root(nn.Module):
    def forward(self, x):
        return (x.float() * 0).sqrt() + x


@pytest.mark.parametrize("scale", [None, 1.0])
def test_an_overflow_in_the_backward_pass_is_pinned_for_the_steps_that_follow(scale, launched):
    model = network(middle=Steep())
    options = {"loss_of": lambda out, y: 200 * (out - y).square().sum(), "optimizer": partial(torch.optim.SGD, lr=1e-5)}
    _, incidents = launched(lambda: train(model, scale=scale, **options))
    found = [(each.phase, each.module, each.op, each.action) for each in incidents]
    assert found == [("backward", None, None, "skipped"), ("backward", "2", "mul", "pinned")]
    assert is_finite(model) and not model[0].weight.equal(network()[0].weight)


def test_a_gradient_that_a_scaler_would_skip_for_ever_is_explained(launched):
    torch.compiler.reset()  # beside compiled code it waits for the scale to fall
    model = network(middle=Root())
    _, (incident,) = launched(lambda: train(model, batches(4), scale=2.0**10))
    assert (incident.cause, incident.phase, incident.module, incident.op) == ("math", "backward", "2", "sqrt")


@pytest.mark.parametrize("gain", [1.0, 1e5])
def test_adam_on_fp16_weights_gets_masters_once_it_has_written_nan(gain, launched):
    adam = partial(torch.optim.Adam, lr=1e-2)
    data = batches(8)
    for x, _ in data:
        x[:, 0] = 0  # so that some gradients are zero
    expected = train(network(gain), data, amp=False, optimizer=adam)
    halved = [(x.half(), y.half()) for x, y in data]
    train(unguarded := network().half(), halved, amp=False, optimizer=adam)
    assert not is_finite(unguarded)

    model = network(gain).half()
    program = partial(train, model, halved, amp=False, optimizer=adam, loss_of=lambda out, y: (out - y).square().mean())
    losses, incidents = launched(program)
    assert losses == pytest.approx(expected, rel=0.02) and is_finite(model)
    assert [incident.cause for incident in incidents] == ["precision", "optimizer"][gain == 1 :]


def test_a_loop_that_leaves_out_every_batch_for_its_overflowing_loss_is_cured(launched):
    def program():
        model, updates = network(), 0
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        for x, _ in batches(12):
            with torch.autocast(KIND, torch.float16):
                loss = (model(x) * 1e5).mean()
            if loss.isfinite():
                (loss * 1e-3).backward()
                optimizer.step()
                updates += 1
        return updates

    updates, (incident,) = launched(program)
    assert (program(), updates, incident.op, incident.action) == (0, 3, "mul", "pinned")


def test_the_programs_own_half_precision_code_takes_a_pins_fp32_values(launched):
    def program():
        model = network(1e5)[:2].half().eval().append(nn.Softsign())
        average = copy.deepcopy(model)
        with torch.no_grad():
            scores = model(batches()[0][0].half()) @ torch.ones(8, 1, device=DEVICE).half()
            average[0].weight.lerp_(model[0].weight, 0.5)
        return scores

    scores, (incident,) = launched(program)
    assert scores.isfinite().all() and not program().isfinite().all() and incident.action == "pinned"


def test_a_closure_that_gives_nan_is_kept_out(launched):
    model, (x, y) = network(), batches()[0]

    def program():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.step(lambda: (model(x) * y * torch.nan).sum().backward())

    _, (incident,) = launched(program)
    assert incident.action == "skipped" and is_finite(model)


def test_explain_changes_nothing(launched):
    expected = train(unguarded := network(1e5), batches(2))
    model = network(1e5)
    losses, incidents = launched(lambda: train(model, batches(2)), explain=True)
    assert str(losses) == str(expected) and str(model.state_dict()) == str(unguarded.state_dict())
    assert (incidents[0].cause, incidents[0].action, incidents[0].pins) == ("precision", "reported", {"0": "all"})
    assert not pins_of(model)


def test_options_reach_a_plain_loop(launched):
    with pytest.raises(NumericsError, match="Call 1 of `model`: fp16 overflow"):
        launched(lambda: train(network(1e5)), stop_on_incident=True)
    model = network(1e5)
    assert not launched(lambda: train(model), fp32_modules=["0"])[1] and is_finite(model)


def test_the_programs_own_error_is_raised(launched):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        launched(lambda: network().half()(torch.ones(2, 3, device=DEVICE).half()))


def test_a_program_with_its_own_guard_is_left_to_it(launched):
    def program():
        with Guard(model := network(1e5).eval()) as guard, guard.autocast():
            guard.evaluate(model, batches()[0][0])
        return guard.incidents

    own, incidents = launched(program)
    assert len(own) == 1 and not incidents


def test_a_server_casts_copies_and_frees_its_models_between_calls_from_threads(launched):
    x = batches()[0][0]

    def program():
        model = network(1e5).eval()
        expected = model(x)
        assert type(pickle.loads(pickle.dumps(model))) is nn.Sequential
        models = [model.half(), copy.deepcopy(model)]
        with ThreadPoolExecutor(4) as pool:
            for result in pool.map(lambda each: each(x.half()), 4 * models):
                assert (result - expected).norm() < 0.01 * expected.norm()
        assert model.float()(x).dtype == torch.float32
        reference = weakref.ref(model)
        del model, models, result, expected
        gc.collect()
        return reference()

    left, incidents = launched(program)
    assert left is None and [incident.action for incident in incidents] == ["pinned", "pinned"]


def test_an_audit_finds_rounding(launched):
    class Positions(nn.Module):
        def forward(self, x):
            positions = torch.arange(2000.0, 2000 + len(x), device=x.device)[:, None]
            return x + (positions @ torch.ones(1, 8, device=x.device)).sin()

    model = network(middle=Positions())

    def program():
        with torch.autocast(KIND, torch.bfloat16):
            model(batches()[0][0])

    _, (incident,) = launched(program)
    assert (incident.cause, incident.module, incident.action) == ("rounding", "2", "pinned")


def test_a_model_that_cannot_be_guarded_runs_after_one_line(launched, capsys):
    model = network()
    model[0]._is_fsdp_managed_module = True  # as FSDP1 marks its modules
    losses, incidents = launched(lambda: train(model))
    assert losses == train(network()) and not incidents
    (line,) = capsys.readouterr().err.splitlines()
    assert "runs as it is" in line and "FSDP1" in line


@pytest.mark.cpu_only("TorchScript does not know the simulated device")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda model: torch.jit.trace(model, batches()[0][0])])
def test_a_model_that_has_been_called_can_become_torchscript(convert, launched):
    model, x = network().eval(), batches()[0][0]
    (before, after), incidents = launched(lambda: (model(x), convert(model)(x)))
    assert torch.equal(before, after) and not incidents
