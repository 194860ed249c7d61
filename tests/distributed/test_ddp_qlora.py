import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from amp_recipes import Guard


def train(rank):
    """Only rank 1 has a batch that overflows."""
    import peft
    from bitsandbytes.nn import Linear4bit

    torch.manual_seed(0)
    layer = Linear4bit(64, 64, compute_dtype=torch.float16, quant_storage=torch.bfloat16).to("cpu")
    base = torch.nn.Sequential(layer, torch.nn.LayerNorm(64))
    base.is_loaded_in_4bit = True  # as transformers tells PEFT
    model = DistributedDataParallel(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"])))
    packed = layer.weight.data.view(torch.uint8).clone()
    optimizer = torch.optim.AdamW(model.parameters())
    with Guard(model, dtype=torch.float16, init_scale=16.0) as guard:

        def step(x):
            with guard.autocast():
                loss = model(x).float().abs().mean()
            guard.scaler.scale(loss).backward()

        for index, x in enumerate(torch.randn(2, 3, 4, 64)[rank]):
            guard.run(step, x * 1e5 if (rank, index) == (1, 1) else x)
            guard.scaler.step(optimizer)
            guard.scaler.update()
            optimizer.zero_grad()
    assert layer.weight.data.view(torch.uint8).equal(packed) and not guard.status.skipped_batches
    return dict(guard.fp32_modules), [weight.detach() for weight in model.parameters() if weight.requires_grad]


@pytest.mark.slow
def test_both_ranks_pin_the_4_bit_layer_that_overflows_on_one(pair):
    (pins, adapter), (other_pins, other_adapter) = pair.run(train)
    assert pins == other_pins != {}
    torch.testing.assert_close(adapter, other_adapter, rtol=0, atol=0)
