"""Ids, positions and timesteps reach the model as they are, at every batch."""

import lightning as L
import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, attach
from tests.toys import Toy, fit, mlp, summary


class Receiver(Toy):
    def __init__(self, fields):
        super().__init__(mlp(), [{"x": torch.randn(8, 4), "field": field} for field in fields])
        self.received = []

    def loss(self, batch):
        self.received.append(batch["field"].cpu())
        return self.net(batch["x"]).square().mean()


def ids(start):
    return start + torch.arange(8.0)


@pytest.mark.parametrize(
    "field_of", [ids, lambda start: torch.stack([ids(start), ids(0) / 16], 1)], ids=["alone", "in a column"]
)
def test_a_field_is_spared_from_the_first_batch_whose_numbers_the_cast_would_change(field_of):
    fields = [field_of(start) for start in (0, 100, 992, 500)]
    guard, model = AmpGuard(), Receiver(fields)
    fit(model, guard, precision="bf16-true")
    assert all(torch.equal(got.float(), given) for got, given in zip(model.received, fields, strict=True))
    assert [field.dtype for field in model.received] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert (summary(guard), guard.status.fp32_fields) == ([(2, "rounding", "", "pinned")], ("batch['field']",))
    assert "would turn 999 into 1000" in guard.incidents[0].message


@pytest.mark.parametrize("field", [ids(248), ids(1000.5), -1e4 * (ids(0) % 2)], ids=["small", "fractions", "a mask"])
def test_other_fields_are_cast(field):
    guard, model = AmpGuard(), Receiver([field] * 2)
    fit(model, guard, precision="bf16-true")
    assert (guard.incidents, {field.dtype for field in model.received}) == ([], {torch.bfloat16})


@pytest.mark.cpu_only("Fabric's guard is the plain loop's, which runs there")
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_fabrics_cast_of_a_modules_inputs_spares_them_too(precision):
    class Table(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids.long()) + 0 * (ids[:, None] @ self.weight[:1])

    fabric, table = L.Fabric(accelerator="cpu", precision=precision), Table(1000, 2)
    with attach(fabric, table) as guard, torch.no_grad():
        model = fabric.setup(table)
        rows = [guard.evaluate(model, ids(start)) for start in (0, 992)]
    assert torch.equal(rows[1], table.weight[992:].float())
    assert summary(guard) == [(0, "rounding", "", "pinned")]
