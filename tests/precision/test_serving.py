"""Pins on their way from a training run to a served model."""

import copy
import json
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from amp_recipes import AmpGuard, Guard, keep_in_fp32
from amp_recipes.precision.pins.serving import pins_within
from tests.toys import Apply, Toy, assert_same_state, fit, mlp, overflowing_mlp, regression

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
TOKENS = torch.arange(12).view(2, 6)
DOWN = "model.layers.0.mlp.down_proj"


def fp16():
    return torch.autocast("cpu", dtype=torch.float16)


def assert_near(result, exact):
    torch.testing.assert_close(result.float(), exact, atol=1e-2, rtol=0)


def nested():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    return nn.Sequential(nn.Linear(4, 4), block, nn.LayerNorm(4), nn.Linear(4, 2)).eval()


def with_large_weights():
    model = overflowing_mlp()
    model[0].weight.data *= 10
    return model


def llama():
    """Its first feed-forward block overflows fp16, and the residual stream carries that value to the last norm."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=16, hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, use_cache=False
    )
    model = LlamaForCausalLM(config).eval()
    model.get_submodule(DOWN).weight.data *= 1e9
    return model


# Casts


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("pins", [["1.0"], ["1"], {"1": "own", "3": "all"}, {"": "own"}, [""]])
def test_a_pin_and_a_cast_may_come_in_either_order(pins, dtype):
    before, after = (nested().to(dtype).float() for _ in range(2))  # so that the cast rounds nothing
    before, after = keep_in_fp32(before, pins).to(dtype), keep_in_fp32(after.to(dtype), pins)
    assert_same_state(before, after)
    torch.testing.assert_close(before(X.to(dtype)), after(X.to(dtype)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "halve",
    [
        lambda model: model.half(),
        lambda model: model.half().half().cpu(),
        lambda model: model.bfloat16().float().half(),
        lambda model: nn.Sequential(model).to("cpu", torch.float16)[0],
        lambda model: pickle.loads(pickle.dumps(model)).half(),
        lambda model: keep_in_fp32(model.half(), ["2"]).half(),
    ],
)
def test_a_weight_that_was_pinned_first_is_never_rounded(halve):
    model = halve(keep_in_fp32(with_large_weights(), ["0"]))
    assert with_large_weights()[0].weight.max() > 65504
    assert torch.equal(model[0].weight, with_large_weights()[0].weight)
    assert model[3].weight.dtype == torch.float16
    assert_near(model(X.half()), with_large_weights()(X))


def test_a_part_that_holds_the_pin_may_be_halved_alone():
    model = keep_in_fp32(nn.Sequential(overflowing_mlp()), ["0.0"])
    assert_near(model[0].half()(X.half()), overflowing_mlp()(X))


def test_a_half_precision_model_that_is_widened_computes_in_fp32_again():
    assert torch.equal(keep_in_fp32(mlp().half(), ["0"]).float()(X), mlp().half().float()(X))


def test_a_cast_keeps_the_parameters_and_their_gradients_match():
    model = keep_in_fp32(nested(), ["1.0"])
    weights = list(model.parameters())
    model(X).sum().backward()
    assert list(map(id, model.half().parameters())) == list(map(id, weights))
    assert [weight.grad.dtype for weight in weights] == [weight.dtype for weight in weights]


@pytest.mark.parametrize("guarded", [False, True])
def test_a_model_that_pins_itself_trains_under_16_true(guarded):
    model = Toy(
        nn.Sequential(Apply(lambda x: x @ torch.eye(4, device=x.device)), *overflowing_mlp()),
        regression(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
    )
    keep_in_fp32(model, ["net.0", "net.1"])
    guard, loss = AmpGuard(), model.loss(regression()[0]).item()
    fit(model, *[guard] * guarded, precision="16-true")
    assert (model.net[1].weight.dtype, model.net[4].weight.dtype) == (torch.float32, torch.float16)
    assert guard.incidents == []
    assert model.float().loss(regression()[0]) < loss


def test_a_guard_can_pin_the_step_of_a_model_that_came_with_pins():
    def loss(model, batch):
        out = model.net(batch[0])
        return ((1e3 * out) @ (1e3 * out).T).mean() * 1e-6

    model = Toy(mlp(), regression(2), loss=loss, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=1e-3))
    fit(keep_in_fp32(model, ["net.0"]), guard := AmpGuard(), precision="16-true")
    assert (guard.fp32_modules, guard.status.skipped_batches) == ({"": "own"}, 0)


@pytest.mark.parametrize("half_weights", [False, True])
def test_pins_that_are_made_permanent_under_an_open_guard_outlive_it(half_weights):
    model = overflowing_mlp().half() if half_weights else overflowing_mlp()
    with Guard(model, fp32_modules=["0"]) as guard:
        keep_in_fp32(model, guard.fp32_modules)
    assert_near(model.half()(X.half()), overflowing_mlp()(X))


def test_the_end_of_a_run_does_not_round_the_pinned_weights():
    model = Toy(
        with_large_weights(), regression(1), optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.0)
    )
    fit(model, AmpGuard(), precision="16-true")
    assert torch.equal(model.half().net[0].weight.cpu(), with_large_weights()[0].weight)


def test_a_model_without_a_pin_is_served_by_the_same_lines():
    assert_near(keep_in_fp32(mlp(), {}).half()(X), mlp()(X))


def test_a_half_precision_lstm_takes_a_pins_result():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.LSTM(8, 8, batch_first=True))

    assert_near(keep_in_fp32(make(), ["0"]).half()(X[None].half())[0], make()(X[None])[0])


def test_a_pin_of_attentions_projection_takes_the_attention_along():
    torch.manual_seed(0)
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).eval(), torch.ones(2, 3, 4)
    layer.self_attn.in_proj_weight.data[8:] = layer.self_attn.out_proj.weight.data[::2] = 100
    exact = layer(x)
    assert not copy.deepcopy(layer).half()(x.half()).isfinite().all()
    assert_near(keep_in_fp32(layer, ["self_attn.out_proj"]).half()(x.half()), exact)


def test_own_code_that_reads_a_childs_half_weight_is_told_to_pin_that_too():
    class TiedHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(12, 4)

        def forward(self, tokens):
            return self.embedding(tokens) @ self.embedding.weight.T

    model = keep_in_fp32(TiedHead(), {"": "own"}).half()
    with pytest.raises(RuntimeError, match="pin that child too"):
        model(TOKENS)
    assert keep_in_fp32(model, ["embedding"])(TOKENS).dtype == torch.float32


@pytest.mark.parametrize("pin", ["0", "2"])
@pytest.mark.parametrize("halved_first", [False, True])
def test_weight_norm_can_be_removed_from_a_pinned_model(pin, halved_first):
    model = mlp()
    nn.utils.parametrizations.weight_norm(model[0])
    keep_in_fp32(model.half() if halved_first else model, [pin]).half()
    before, printed = model(X.half()), repr(model).count("pinned")
    nn.utils.parametrize.remove_parametrizations(model[0], "weight")
    assert_near(model(X.half()), before.float())
    assert model.get_submodule(pin).weight.dtype == torch.float32 and 0 < repr(model).count("pinned") <= printed


def test_a_traced_graph_with_a_pinned_layer_can_be_pickled():
    graph = keep_in_fp32(torch.fx.symbolic_trace(overflowing_mlp()), ["0"])
    with fp16():
        result = pickle.loads(pickle.dumps(graph))(X)
    assert_near(result, overflowing_mlp()(X))


# Printing and exporting


def test_print_shows_the_pins_and_nothing_else_changes():
    plain = repr(nested()).splitlines()
    lines = repr(keep_in_fp32(nested(), {"1": "own", "1.2": "all"}).half()).splitlines()
    assert [line.partition("  # ")[0] for line in lines] == plain
    assert [line.strip() for line in lines if line not in plain] == [
        "(1): Sequential(  # own code pinned to fp32",
        "(2): Linear(in_features=4, out_features=4, bias=True)  # pinned to fp32",
    ]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"TorchScript.*keep_in_fp32.*torch\.export"):
        torch.jit.script(nn.Sequential(keep_in_fp32(mlp(), ["0"])))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_pin_of_a_part_that_is_torchscript_already_warns():
    with pytest.warns(UserWarning, match="'0' is TorchScript"):
        keep_in_fp32(nn.Sequential(torch.jit.script(mlp())), ["0"])


class Autocast(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        with fp16():
            return self.model(x)


def servable(kind, pins):
    model = keep_in_fp32(overflowing_mlp().eval(), pins)
    return (model.half(), X.half()) if kind == "half" else (Autocast(model).eval(), X)


@pytest.mark.parametrize(("kind", "pins"), [("half", ["0"]), ("half", {"": "own", "0": "all"}), ("mixed", ["0"])])
def test_an_exported_program_keeps_the_pins(kind, pins, tmp_path):
    model, x = servable(kind, pins)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    result = torch.export.load(tmp_path / "model.pt2").module()(x)
    torch.testing.assert_close(result, model(x), rtol=0, atol=0)
    assert_near(result, overflowing_mlp()(X))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "pins"), [("half", ["0"]), ("half", {"": "own", "0": "all"}), ("mixed", ["0"])])
def test_an_onnx_graph_keeps_the_pins(kind, pins, tmp_path):
    pytest.importorskip("onnxscript")
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, x = servable(kind, pins)
    torch.onnx.export(model, (x,), path := tmp_path / "model.onnx", input_names=["x"])
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    dtypes = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    # The runtime may widen fp16 on a CPU, so its result alone would prove nothing.
    products = [dtypes[node.output[0]] for node in graph.node if node.op_type == "Gemm"]
    assert products == [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16]
    (result,) = runtime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_near(torch.from_numpy(result), overflowing_mlp()(X))


# Paths


def two_towers():
    return nn.ModuleDict({"left": nested(), "right": nested(), "head": mlp()})


def test_the_pins_of_a_part_are_relative_to_it():
    model, pins = two_towers(), {"left.1": "own", "left.3": "all", "head": "all"}
    assert pins_within(model, model, pins) == pins
    assert pins_within(torch.compile(model.left), model, pins) == {"1": "own", "3": "all"}
    assert pins_within(model.left[1][0], model, pins) == pins_within(model.right, model, pins) == {}
    assert pins_within(model.head[0], model, pins) == {"": "all"}
    assert pins_within(Autocast(model.head), model, pins) == {"model": "all"}


def test_a_shared_module_is_found_under_its_other_path():
    model = two_towers()
    model.right[3] = model.left[3]
    assert pins_within(model.right, model, {"left.3": "all"}) == {"3": "all"}


def test_a_copy_is_recognised_unless_it_could_be_of_several_parts():
    model, pins = two_towers(), {"left.1": "own", "head.0": "all"}
    assert pins_within(mlp(), model, pins) == {"0": "all"}
    with pytest.raises(ValueError, match=r"any of \['left', 'right'\]"):
        pins_within(nested(), model, pins)
    with pytest.raises(ValueError, match="neither a part nor a copy"):
        pins_within(nn.Conv1d(1, 1, 1), model, pins)


def test_without_the_model_the_paths_must_fit_as_they_are():
    assert pins_within(two_towers(), None, {"head.0": "all"}) == {"head.0": "all"}
    with pytest.raises(ValueError, match=r"no module 'head\.0'"):
        pins_within(mlp(), None, {"head.0": "all"})


def test_the_pin_of_a_deleted_module_is_named():
    model = two_towers()
    del model["head"]
    with pytest.warns(UserWarning, match=r"head\.0"):
        assert pins_within(model, model, {"head.0": "all", "left": "own"}) == {"left": "own"}


def with_lora():
    return get_peft_model(llama(), LoraConfig(r=2, target_modules=["down_proj"], modules_to_save=["lm_head"]))


@pytest.mark.parametrize(
    ("pin", "merged"),
    [
        (DOWN, DOWN),
        (f"{DOWN}.base_layer", DOWN),
        (f"{DOWN}.lora_B.default", DOWN),
        ("lm_head.modules_to_save.default", "lm_head"),
    ],
)
def test_pins_follow_a_merge(pin, merged):
    model = nn.ModuleDict({"net": with_lora()})
    pins = {f"net.base_model.model.{pin}": "all"}
    assert pins_within(model.net, model, pins) == {f"base_model.model.{pin}": "all"}
    assert pins_within(copy.deepcopy(model.net).merge_and_unload(), model, pins) == {merged: "all"}
    served = model.net.merge_and_unload()
    assert pins_within(served, model, pins) == {merged: "all"}
    model["net"] = served
    assert pins_within(served, model, pins) == {merged: "all"}


@pytest.mark.parametrize("pins", [[], ["0"]])
def test_a_guard_tells_whether_a_served_model_has_pins_enough(pins):
    model = keep_in_fp32(overflowing_mlp(), ["2", *pins]).half()
    with Guard(model) as check, torch.no_grad():
        check.evaluate(model, X)
    assert [list(incident.pins) for incident in check.incidents] == ([] if pins else [["0"]])
    assert model(X).isfinite().all()


def test_a_model_that_was_pinned_before_its_merge_stays_pinned():
    served = keep_in_fp32(with_lora(), ["*.down_proj"]).merge_and_unload()
    assert_near(served.half()(TOKENS).logits, llama()(TOKENS).logits)


@pytest.mark.parametrize("pins", [["*.lora_B.default"], {"*.down_proj": "own"}])
def test_the_pin_of_an_adapter_survives_a_merge_in_half_precision(pins):
    served = keep_in_fp32(with_lora(), pins).half().merge_and_unload()
    assert_near(served(TOKENS).logits, llama()(TOKENS).logits)


def test_a_fine_tuned_model_is_merged_saved_reloaded_and_served(tmp_path):
    model = with_lora()
    with Guard(model) as guard:
        guard.evaluate(fp16()(model), TOKENS)
    merged = model.merge_and_unload()
    merged.config.fp32_modules = guard.fp32_modules_in(merged)
    keep_in_fp32(merged, merged.config.fp32_modules).half().save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]

    served = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert not copy.deepcopy(served).half()(TOKENS).logits.isfinite().all()
    keep_in_fp32(served, served.config.fp32_modules).half()
    assert_near(served(TOKENS).logits, llama()(TOKENS).logits)
    assert served.generate(TOKENS, max_new_tokens=2).tolist() == llama().generate(TOKENS, max_new_tokens=2).tolist()
