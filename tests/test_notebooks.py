"""`make notebooks` runs them, which takes minutes; this checks what it left in them."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.mark.parametrize("name", ["why_is_my_loss_nan", "what_half_precision_does_to_an_update"])
def test_a_notebook_was_run_from_top_to_bottom_and_shows_plots_but_no_local_paths(name):
    cells = json.loads((NOTEBOOKS / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    outputs = [output for cell in code for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert not any(output["output_type"] == "error" for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not re.findall(r"(?<!\w)/[\w.-]+/\S+", "".join("".join(output.get("text", "")) for output in outputs))
