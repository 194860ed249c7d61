import pytest

from amp_recipes.engine.explanations import whole_numbers_changed
from amp_recipes.precision.pins.whole_numbers import Change
from amp_recipes.reporting.redaction import redacted

CHANGED = {
    "It is /home/ann/runs/epoch=3.ckpt. Lower the rate, a/b.": "It is …/epoch=3.ckpt. Lower the rate, a/b.",
    "saved in /Users/Ann Lee/my runs/last": "saved in …/last",
    "saved in /home/ann": "saved in …",
    "saved in /last.ckpt": "saved in …/last.ckpt",
    "load_pins(net, '/tmp/ann/net')": "load_pins(net, '…/net')",
    r"C:\Users\Ann Lee\a.ckpt and \\server\ann\b.ckpt": "…/a.ckpt and …/b.ckpt",
    "s3://bucket/ann/a.ckpt, ~ann/b.ckpt, ../../home/ann/c.ckpt": "…/a.ckpt, …/b.ckpt, ..…/c.ckpt",
    "Sample 3 of `x` stands out, with a value of size 1.23457e+06.": "Sample 3 of `x` stands out.",
    "mm failed with ValueError: got 'a. b'. The same step runs in fp32.": (
        "mm failed with ValueError. The same step runs in fp32."
    ),
    "The call then raised KeyError: 7.5.\n  Next.": "The call then raised KeyError.\n  Next.",
}
KEPT = [
    "addmm at transformers/.../modeling_t5.py:12 and at peft/layer.py:3",
    "its mean loss is 0 / 0, in batch['a/b'] of <script>x</script>",
    "…/last.ckpt",
    r'keep_in_fp32(model, ["$\\alpha$"])',
]


def test_folders_values_and_the_texts_of_exceptions_go():
    assert {text: redacted(text) for text in CHANGED} == CHANGED


@pytest.mark.parametrize("text", KEPT)
def test_other_text_stays(text):
    assert redacted(text) == text


def test_a_whole_number_of_the_batch_goes():
    message = whole_numbers_changed(Change(field="ids", dtype="bf16", number=90417, rounded=90624.0))
    assert "90417" in message and redacted(message).endswith("its cast to bf16 would change them.")
