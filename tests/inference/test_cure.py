import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from amp_recipes import NumericsError, cure, load_pins, save_pins
from amp_recipes.audit import schedule
from amp_recipes.inference import calls
from amp_recipes.precision.pins.modes import pins_of
from tests.toys import DEVICE, Apply, is_traced, short_of_memory


def network(gain=1e4):
    """Its first layer overflows fp16 for the inputs of `sample`, unless ``gain`` is small."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    model[0].weight.data *= gain
    return model.to(DEVICE).eval()


def sample():
    return 100 * torch.randn(16, 8, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def autocast():
    return torch.autocast(torch.device(DEVICE).type, torch.float16)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("halved", [True, False])
def test_a_model_is_cured_for_good(halved, caplog):
    model, x = network(), sample()
    expected = model(x)
    with torch.inference_mode(), torch.autocast(x.device.type, torch.float16, enabled=not halved):
        if halved:
            model, x = model.half(), x.half()
        assert model(x).isnan().any()
        result = cure(model, x)
        assert torch.equal(model(x), result)
    torch.testing.assert_close(result.float(), expected, atol=5e-3, rtol=0)
    assert pins_of(model) == {"0": "all"}
    assert caplog.text.count("Call 1 of `Sequential`: fp16 overflow in module '0'") == len(caplog.messages) == 1
    assert not any(word in caplog.messages[0] for word in ("step", "batch", "validat"))


def test_a_healthy_call_runs_once_and_is_untouched(caplog):
    model, x = nn.Sequential(network(1), nn.Dropout()).half(), sample().half()
    entry, runs = nn.Module.__call__, []
    model.register_forward_hook(lambda *_: runs.append(1))
    torch.manual_seed(0)
    expected, then = model(x), torch.rand(1)
    torch.manual_seed(0)
    assert torch.equal(cure(model, x), expected) and torch.rand(1) == then
    assert len(runs) == 2 and not caplog.messages
    assert nn.Module.__call__ is entry and type(model) is nn.Sequential
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}


@pytest.mark.parametrize("hide", [lambda y: y.argmax(-1), lambda y: y.nan_to_num().round(), lambda y: (y > 0).tolist()])
def test_a_nan_that_the_caller_hides_is_cured_and_the_caller_runs_once(hide):
    model, x, runs = network(), sample()[:4], []
    expected = hide(model(x))

    def predict(x):
        runs.append(1)
        with autocast():
            return hide(model(x).float())

    assert str(cure(predict, x)) == str(expected)
    assert len(runs) == 1


def test_an_overflow_that_the_module_itself_hides_is_cured():
    class Norm(nn.Module):
        def forward(self, x):
            return x * x.pow(2).mean(-1, keepdim=True).rsqrt()

    model, x = nn.Sequential(Norm(), network(1)), 10 * sample()
    expected = model(x)
    assert model.half()(x.half()).isfinite().all()
    torch.testing.assert_close(cure(model, x.half()).float(), expected, atol=5e-3, rtol=0)
    assert list(pins_of(model)) == ["0"]


def test_the_parts_after_a_pin_take_its_result_though_no_module_call_holds_both():
    class Codec(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = network()

        def decode(self, x):
            return self.last(self.norm(self.first(x)))

    codec = Codec()
    expected = codec.decode(sample())
    result = cure(lambda x: codec.decode(x), (codec.half(), sample().half())[1])
    torch.testing.assert_close(result.float(), expected, atol=5e-3, rtol=0)
    assert pins_of(codec) == {"first": "all"}


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_overflow_outside_the_modules_is_cured_with_the_same_random_numbers(goes_on):
    first, second = network(1), network(1e-3)
    generator = torch.Generator()

    def pipeline():
        noise = torch.randn(16, 8, generator=generator) + torch.randn(16, 8)
        large = first(noise.to(first[0].weight)).repeat(1, 2) * 1e3 * 1e3
        return second(large) if goes_on else large

    def seeded(call):
        torch.manual_seed(2)
        generator.manual_seed(3)
        return call().float()

    expected = seeded(pipeline)
    first.half()
    second.half()
    assert not seeded(pipeline).isfinite().all()
    result = seeded(lambda: cure(pipeline))
    assert (result - expected).norm() < 0.01 * expected.norm()
    assert torch.equal(seeded(pipeline), result)


def test_the_own_code_of_a_forward_that_is_passed_directly_is_checked():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = network(1)

        def forward(self, x):
            return (self.layer(x) * 1e3 * 1e3).softmax(-1).argmax(-1)

    model = Classifier()
    expected = model(sample())
    assert not torch.equal(model.half()(sample().half()), expected)
    assert torch.equal(cure(model.forward, sample().half()), expected)


class Root(nn.Module):
    def forward(self, x):
        return (-x.abs()).sqrt()


@pytest.mark.parametrize(
    ("cause", "words"), [("data", "Sample 3 of `input`"), ("state", "0.2.weight was not"), ("math", "in fp32 too")]
)
def test_what_no_pin_cures_is_raised_even_past_the_callers_handler(cause, words):
    model, x = nn.Sequential(network(1), Root() if cause == "math" else nn.Identity()).half(), sample().half()
    if cause != "math":
        (x if cause == "data" else model[0][2].weight)[3, 0] = torch.nan

    def predict(x):
        try:
            return model(x)
        except RuntimeError:
            return None

    with pytest.raises(NumericsError, match=f"(?s)Call 1 of `predict`, in `model`: .*{words}") as raised:
        cure(predict, x)
    assert raised.value.incident.cause == cause and not pins_of(model)
    assert "step" not in str(raised.value)


@pytest.mark.parametrize("notice", ["this call was audited", "memory was short", "repeated what it does to runs"])
def test_a_notice_speaks_of_the_call(notice, monkeypatch, caplog):
    def harmless_overflow(x):
        nonlocal runs
        runs += 1
        return (1e5 * x.abs() + 1e5).tanh()

    runs = 0
    layers = {"memory was short": short_of_memory(is_traced), "repeated what it does to runs": Apply(harmless_overflow)}
    monkeypatch.setattr(schedule, "_LONG", 0)
    cure(nn.Sequential(network(1), layers.get(notice, nn.Identity())).half(), sample().half())
    assert notice in caplog.text
    assert not any(word in message for message in caplog.messages for word in ("step", "batch", "guard", "="))


def test_a_function_that_is_run_again_draws_the_same_from_pythons_generator():
    def noisy():
        return (model(sample().half()).abs() * 1e5 + 1e5).log() + rng.random()

    model, rng, twin = network(1).half(), random.Random(0), random.Random(0)
    cure(noisy)
    twin.random()
    assert rng.random() == twin.random()


def test_an_ordinary_error_passes_through():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        cure(network().half(), sample().half()[:, :3])


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"cure\(model, x\); got a Tensor"):
        cure(sample())
    with pytest.raises(TypeError, match="got a generator"):
        cure(lambda: (x for x in sample()))


@pytest.mark.cpu_only("the compiler's back end is the CPU's")
def test_a_compiled_model_is_cured():
    model, x = network(), sample()
    expected = model(x)
    compiled = torch.compile(model, backend="aot_eager")
    with autocast():
        torch.testing.assert_close(cure(compiled, x).float(), expected, atol=5e-3, rtol=0)
        assert compiled(x).isfinite().all()


def test_threads_cure_one_model_together():
    model, x = network(), sample()
    expected = model(x)
    start = threading.Barrier(3)
    model.half()

    def serve(_):
        start.wait()
        return cure(model, x.half())

    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(serve, range(3)):
            torch.testing.assert_close(result.float(), expected, atol=5e-3, rtol=0)


def test_a_forward_pass_that_waits_for_another_thread_does_not_hang(monkeypatch):
    monkeypatch.setattr(calls, "_WAIT_FOR_A_PART", 0.01)

    class Spreading(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = network(1)

        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(lambda: cure(lambda: self.part(x))).result(timeout=20)

    model = Spreading()
    assert torch.equal(cure(model, sample()), model.part(sample()))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_replays_only_the_token_that_failed_and_keeps_its_cache_clean(cache, tmp_path, caplog):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, initializer_range=0.5)
    config.bos_token_id = config.eos_token_id = None
    model = transformers.GPT2LMHeadModel(config).to(DEVICE).eval()
    model.transformer.wpe.weight[6] *= 1e5  # a simulated overflow, at the fifth new token
    options = {"max_new_tokens": 10, "pad_token_id": 0, "cache_implementation": cache, "disable_compile": True}
    prompt = torch.tensor([[1, 2, 3]], device=DEVICE)
    model.transformer.wpe.weight.clamp_(-6.5e4, 6.5e4)
    model.transformer.h[0].ln_2 = nn.Identity()
    expected = model.generate(prompt, **options)
    fresh = copy.deepcopy(model.half())
    assert not torch.equal(model.generate(prompt, **options), expected)

    positions = []
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: positions.append(int(args[0].max())))
    assert torch.equal(cure(model.generate, prompt, **options), expected)
    assert "Call 1 of `generate`: fp16 overflow in transformer.h.0.mlp" in caplog.text
    assert [positions.count(position) for position in (3, 4, 5, 11)] == [1] * 4 and positions.count(6) > 1
    save_pins(model, tmp_path)
    assert torch.equal(load_pins(fresh, tmp_path).generate(prompt, **options), expected)


@pytest.mark.cpu_only("TorchScript does not know the simulated device")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_checked_though_no_pin_reaches_it():
    healthy, spoilt = (torch.jit.script(network(gain).half()) for gain in (1, 1e4))
    assert torch.equal(cure(healthy, sample().half()), healthy(sample().half()))
    with pytest.raises(NumericsError, match="fp16 overflow"):
        cure(spoilt, sample().half())
