import numpy as np
import pytest
import torch

pytest.importorskip("diffusers")

from amp_recipes import cure, load_pins, save_pins
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from amp_recipes.precision.pins.modes import pins_of
from tests.inference.pipelines import arguments, small_pipeline

pytestmark = [pytest.mark.cpu_only("the pipeline picks its device"), pytest.mark.filterwarnings("ignore:invalid value")]


def pixels(output):
    return np.asarray(output.images[0]).astype(int)


def test_a_black_image_from_a_simulated_vae_overflow_is_cured_without_denoising_again(tmp_path, caplog):
    pipe, steps = small_pipeline(), []
    expected = pixels(pipe(**arguments(torch.float32, steps=3)))
    call = arguments(torch.float16, steps=3)
    pipe.to(torch.float16)
    with fast_half_kernels():
        assert pixels(pipe(**call)).max() == 0
        cured = pixels(cure(pipe, **call, callback_on_step_end=lambda _, step, *rest: steps.append(step) or {}))
        assert np.abs(cured - expected).mean() < 1 and expected.std() > 20
        assert steps == [0, 1, 2]
        assert list(pins_of(pipe.vae)) == ["decoder.up_blocks.1.resnets.0.conv1"] and not pins_of(pipe.unet)
        assert "Call 1 of `StableDiffusionPipeline`, in `vae`: fp16 overflow in decoder.up_blocks.1" in caplog.text
        assert (pixels(pipe(**call)) == cured).all()

        save_pins(pipe, tmp_path)
        assert (pixels(load_pins(small_pipeline().to(torch.float16), tmp_path)(**call)) == cured).all()
