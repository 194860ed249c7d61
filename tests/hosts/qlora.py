"""Makes the hosts' scenarios QLoRA's: the first layer of every toy net is then in NF4, with an adapter."""

import functools

import pytest
import torch
from torch import nn

from tests import toys
from tests.hosts.driver import Driver
from tests.hosts.plain_driver import DTYPES


@functools.cache
def adapted_class():
    from bitsandbytes.nn import Linear4bit

    class Linear(Linear4bit):
        """It holds its adapter itself, so that the scenarios' paths stay right. As many numbers train as before."""

        def __init__(self, linear):
            super().__init__(linear.in_features, linear.out_features, False, torch.float32, quant_type="nf4")
            self.support_avx512bf16_for_cpu = False  # it evaluates as on a GPU
            self.weight.data = linear.weight.data
            self.down = nn.Parameter(torch.randn(linear.in_features, 4))
            self.up = nn.Parameter(torch.zeros(4, linear.out_features))

        def forward(self, x):
            update = x @ self.down @ self.up
            return super().forward(x).to(update.dtype) + update

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)  # torch cannot load the scales

    return Linear


@pytest.fixture(autouse=True)
def as_qlora(monkeypatch):
    def initialise(driver, *args, **kwargs):
        plain_init(driver, *args, **kwargs)
        for layer in driver.net.modules():
            if isinstance(layer, adapted_class()):
                layer.compute_dtype = DTYPES[driver.precision.partition("-")[0]]

    plain_init = Driver.__init__
    monkeypatch.setattr(Driver, "__init__", initialise)
    monkeypatch.setattr(toys, "first_layer", lambda linear: adapted_class()(linear).to("cpu"))
