import logging

import pytest

pytest.importorskip("transformers")

SHORT = ["model.sentences=[[The house is small., Das Haus ist klein.]]", "model.max_new_tokens=7"]


@pytest.mark.hub
def test_flan_t5_gives_padding_in_fp16_and_german_with_pins_that_were_saved_and_loaded(run_recipe, caplog):
    caplog.set_level(logging.INFO)
    unguarded = run_recipe("t5_inference", "guard=none", *SHORT)
    assert unguarded.failed and unguarded.score == 0 and "-> <pad><pad><pad>" in caplog.text

    cured = run_recipe("t5_inference", *SHORT)
    assert not cured.failed and "-> Das Haus ist klein" in caplog.text
    assert cured.fp32_modules and all(path.endswith("DenseReluDense.wo") for path in cured.fp32_modules)
    assert (cured.directory / "fp32_pins.json").is_file()
