"""Ten pretrained models, fine-tuned in half precision with and without the guard, against fp32.

Every run uses AdamW at 1e-5, with dropout, layer drop and input masking off, and ends at its first non-finite loss.
Its figure is the largest relative difference of one step's loss from fp32's. By default four batches take turns, which
a model memorises. `--new-batches` gives a new one at every step, and needs espeak-ng for the two speech models.

    autocast          `CpuFp16()` on a CPU, "16-mixed" on a GPU
    half              `model.half()` and fp16 batches, in a Trainer with the default precision
    16-true           that precision
    torch-autocast    Lightning's `MixedPrecision`, with torch's own op policy

Two controls in fp32 arithmetic say what a figure means: a model that is never updated, and, after a miss, one whose
weights are rounded to fp16 for each step. The known misses have two reasons:

- Masters that start on fp16 values lag, since an update shows only once a master has moved half a step of fp16's grid.
  That is so after `half()`, and always for t5-small, whose published weights are nearly all fp16 values.
- wav2vec2 and DETR amplify any rounding. On four batches their rows show only that the runs stay finite.

The sentences and their labels are model-written, the sound is synthetic, and the images are crops of scikit-learn's two
photographs (credited in docs/recipes.md). The zoo tests arithmetic, and says nothing of a model's quality.
"""
