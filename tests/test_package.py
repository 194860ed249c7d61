import ast
import doctest
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import amp_recipes

PACKAGE = Path(amp_recipes.__file__).parent
ROOT = Path(__file__).parents[1]


# Each imports only those before it.
LAYERS = [
    "torch_hooks",
    "numerics",
    "snapshot",
    "precision",
    "distributed",
    "tracing",
    "diagnosis",
    "reporting",
    "audit",
    "divergence",
    "checkpoints",
    "run",
    "engine",
    "loop",
    "inference",
    "doctor",
    "integrations",
    "launch",
    "recipes",
]
FRAMEWORKS = ("lightning", "pytorch_lightning", "torchmetrics", "accelerate", "transformers", "hydra", "torchvision")
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """Every module that it imports, also inside a function or only for type checking."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in FILES else node.module for name in names}
    return found


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_only_those_below_it(layer):
    above = [f"amp_recipes.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    forbidden = ("deepspeed", *above, *(("hydra", "torchvision") if layer == "integrations" else FRAMEWORKS))
    modules = [module for module in FILES if module.startswith(f"amp_recipes.{layer}.")]
    found = [(module, name) for module in modules for name in imports_of(module)]
    assert found
    assert [(module, name) for module, name in found if name.startswith(forbidden) or name == "amp_recipes"] == []


def test_no_files_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module) & FILES.keys() for module in FILES})
    assert set(order.static_order()) == set(FILES)


def test_a_guarded_plain_loop_imports_no_library_that_it_does_not_use(tmp_path):
    script = f"""
import sys, torch
from amp_recipes import Guard

unused = ("lightning", "pydantic", "bitsandbytes", "torchao")
model = torch.nn.Linear(2, 1)
with Guard(model, log_dir={str(tmp_path)!r}, save_batches=1) as guard:
    guard.run(lambda x: guard.scaler.scale(model(x).sum()).backward(), torch.full((2,), torch.nan))
print(len(guard.incidents), [name for name in sys.modules if any(word in name for word in unused)])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "1 []\n"


@pytest.mark.parametrize(
    "module",
    [
        "integrations.lightning.callbacks",
        "precision.pins.lasting",
        "precision.pins.saving",
        "loop.diagnose",
        "loop.guard",
        "inference.cure",
    ],
)
def test_the_docstrings_examples_run(module):
    results = doctest.testmod(importlib.import_module(f"amp_recipes.{module}"))
    assert (results.failed, results.attempted > 0) == (0, True)


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / (file or page.name)
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_the_docs_link_to_files_and_headings_that_exist():
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


@pytest.mark.cpu_only("it only imports")
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_callbacks_import_no_recipe_dependency_and_leave_a_quietened_lightning_quiet(package):
    # Lightning itself imports torchvision where that is installed, which is beyond this package.
    script = f"""
import logging, sys, amp_recipes
assert not {{"lightning", "hydra", "torchvision", "tensorboard"}} & set(sys.modules)
from {package} import Trainer
by_lightning = set(sys.modules)
from amp_recipes import *
AmpGuard(), CpuFp16()
assert not {{"hydra", "torchvision", "tensorboard"}} & (set(sys.modules) - by_lightning)

Trainer(callbacks=[AmpGuard()])
logging.getLogger({package!r}).setLevel(logging.ERROR)
Trainer(callbacks=[AmpGuard()])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout + done.stderr).count("GPU available") == 1
