"""A new pickle names one module of the package, so that the others may move."""

import copy
import io
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import amp_recipes
from amp_recipes import AmpGuard, CpuFp16, NumericsError, _stored
from tests.stored.test_releases import FIXTURES, pinned_models, unpickled

CALLBACKS = ["AmpGuard", "Fp32Fallback", "LossScaling", "MasterWeights", "NonFiniteCheck"]
VALUES = {
    **{name: getattr(amp_recipes, name) for name in CALLBACKS},
    "a callback after a run": lambda: unpickled("callback"),
    "CpuFp16": CpuFp16,
    "an incident, its error and the status": lambda: unpickled("incident"),
    "pinned models": pinned_models,
}


class Subclass(AmpGuard):
    pass


def modules_named_by(value):
    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    modules = set()
    Noting(io.BytesIO(pickle.dumps(value))).load()
    return {module for module in modules if module.startswith("amp_recipes")}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_it_names_only_the_stored_module(make):
    assert modules_named_by(make()) == {"amp_recipes._stored"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
class TestCopies:
    def test_a_callback_keeps_more_incidents_than_a_checkpoint_does(self, duplicate):
        guard = unpickled("callback")
        guard.incidents.extend(replace(guard.incidents[0], step=step) for step in range(1100))
        twin = duplicate(guard)
        assert (type(twin), twin.incidents, twin.status) == (AmpGuard, guard.incidents, guard.status)
        assert twin.status.fp32_share > 0

    def test_a_subclass_keeps_its_class_and_an_attribute_that_leads_back_to_it(self, duplicate):
        guard = Subclass()
        guard.owners = [guard]
        twin = duplicate(guard)
        assert (type(twin), twin.owners) == (Subclass, [twin])

    def test_an_error_keeps_its_incident_and_its_notes(self, duplicate):
        error = NumericsError(unpickled("incident")[0])
        error.add_note("a note")
        twin = duplicate(error)
        assert (type(twin), twin.incident, twin.__notes__) == (NumericsError, error.incident, ["a note"])
        assert twin.incident.cause is error.incident.cause


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_one_of_a_later_format_is_refused(make, monkeypatch):
    value = make()
    with monkeypatch.context() as patch:
        patch.setattr(_stored, "FORMAT_VERSION", 99)
        later = pickle.dumps(value)
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        pickle.loads(later)


@pytest.mark.cpu_only("runs in a process of its own")
def test_new_and_old_pickles_open_before_the_package_is_imported(tmp_path):
    torch.save(pinned_models(), tmp_path / "models.pt")
    (tmp_path / "guard.pickle").write_bytes(pickle.dumps(unpickled("callback")))
    script = f"""
import pathlib, pickle, sys, torch

old, new = pathlib.Path({str(FIXTURES)!r}), pathlib.Path({str(tmp_path)!r})
for path in [*old.glob("pinned_models_*.pt"), new / "models.pt"]:
    assert "pinned to fp32" in repr(torch.load(path, weights_only=False)["half"])
assert not {{"lightning", "pydantic"}} & set(sys.modules)
for path in [*old.glob("*.pickle"), new / "guard.pickle"]:
    pickle.loads(path.read_bytes())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
