"""Every scenario of this folder once more, on nets with a 4-bit layer and an adapter."""

import importlib
from pathlib import Path

import pytest

from tests.hosts.qlora import as_qlora  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only("bitsandbytes has no kernels for the simulated device")]

for file in sorted(Path(__file__).parent.glob("test_*.py")):
    if "qlora" not in file.name:
        members = vars(importlib.import_module(f"tests.hosts.{file.stem}"))
        globals().update({name: test for name, test in members.items() if name.startswith("test_")})
