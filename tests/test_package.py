import ast
import doctest
import importlib
import re
from pathlib import Path

import pytest

import amp_recipes

PACKAGE = Path(amp_recipes.__file__).parent
ROOT = Path(__file__).parents[1]


def imports_of(layer):
    nodes = [node for path in (PACKAGE / layer).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


@pytest.mark.parametrize(
    ("layer", "forbidden"),
    [
        ("numerics", ("lightning", "hydra", "amp_recipes.callbacks", "amp_recipes.recipes")),
        ("callbacks", ("hydra", "torchvision", "amp_recipes.recipes")),
    ],
)
def test_a_layer_imports_only_those_before_it(layer, forbidden):
    found = imports_of(layer)
    assert "torch" in found
    assert [name for name in found if name.startswith(forbidden)] == []


@pytest.mark.parametrize("module", ["integrations.lightning.callbacks", "numerics.precision.pins", "guard.diagnose"])
def test_the_docstrings_examples_run(module):
    results = doctest.testmod(importlib.import_module(f"amp_recipes.{module}"))
    assert (results.failed, results.attempted > 0) == (0, True)


def test_the_docs_link_to_files_that_exist():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
