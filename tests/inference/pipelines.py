"""A small diffusers pipeline with random weights."""

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel


def small_pipeline(*, width=32, overflows=True):
    """The overflow is simulated: one convolution of the VAE's decoder is scaled up, and a norm undoes that."""
    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(width, 2 * width),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
    )
    vae = AutoencoderKL(
        block_out_channels=(32, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        scaling_factor=10.0,
    )
    if overflows:
        vae.decoder.up_blocks[1].resnets[0].conv1.weight.data *= 5e5
    scheduler = DDIMScheduler(beta_end=0.012, steps_offset=1, clip_sample=False)
    pipe = StableDiffusionPipeline(vae.eval(), None, None, unet.eval(), scheduler, None, None, None, False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def arguments(dtype, *, steps):
    """The same noise in any dtype, which a generator alone would not give."""
    generator = torch.Generator().manual_seed(1)
    prompt = torch.randn(1, 8, 16, generator=generator).to(dtype)
    return {
        "prompt_embeds": prompt,
        "negative_prompt_embeds": torch.zeros_like(prompt),
        "latents": torch.randn(1, 4, 16, 16, generator=generator).to(dtype),
        "num_inference_steps": steps,
    }
