"""What `cure` costs on a small diffusers pipeline whose VAE overflows (simulated): python -m benchmarks.cure"""

import argparse
import logging
import time
from statistics import median

import numpy as np
import torch

from amp_recipes import cure
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from tests.inference.pipelines import arguments, small_pipeline


def timed(function, *args, **kwargs):
    started = time.process_time()
    image = np.asarray(function(*args, **kwargs).images[0]).astype(int)
    return time.process_time() - started, image


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="of denoising; 50 is the pipeline's default")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("amp_recipes").setLevel(logging.ERROR)
    call = arguments(torch.float16, steps=options.steps)
    _, expected = timed(small_pipeline(), **arguments(torch.float32, steps=options.steps))
    seconds, errors = {}, {}
    with fast_half_kernels():
        for _ in range(options.repeats):
            healthy, spoilt = (small_pipeline(overflows=each).to(torch.float16) for each in (False, True))
            runs = {
                "healthy": (healthy,),
                "healthy, under cure": (cure, healthy),
                "overflowing": (spoilt,),
                "overflowing, under cure": (cure, spoilt),
                "the call after that": (spoilt,),
            }
            for name, run in runs.items():
                elapsed, image = timed(*run, **call)
                seconds.setdefault(name, []).append(elapsed)
                errors[name] = "" if "healthy" in name else f"{np.abs(image - expected).mean():.2f} of 255 from fp32"
    for name, values in seconds.items():
        print(f"{name:<24} {median(values):5.2f} s  {median(values) / median(seconds['healthy']):.2f}x  {errors[name]}")


if __name__ == "__main__":
    main()
