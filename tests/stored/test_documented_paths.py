"""What the docs, examples and notebooks of a release imported from below the top level."""

import pkgutil

import pytest


@pytest.mark.parametrize(
    "path",
    [
        "numerics.cpu.cuda_policy:cpu_fp16",
        "numerics.cpu.cuda_policy:cuda_autocast_policy",
        "numerics.cpu.half_kernels:fast_half_kernels",
        "numerics.half_kernels:fast_half_kernels",
        "recipes.data.labelled:LabelledData",
        "recipes.faults:SimulatedFaultyConvolution",
        "recipes.faults:SimulatedTransientRelu",
        "recipes.float_step:FloatStep",
        "recipes.models.pure_half:MlpRegressor",
        "reporting:read_incidents",
    ],
)
def test_it_is_in_a_real_module(path):
    assert callable(pkgutil.resolve_name(f"amp_recipes.{path}"))
    assert pkgutil.resolve_name(f"amp_recipes.{path.partition(':')[0]}").__file__
