"""An update that never calls its closure ends as it does without the guard."""

import pytest
import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from amp_recipes import AmpGuard
from tests.toys import Toy, fit, mlp, regression


class DeafSGD(torch.optim.SGD):
    def step(self, closure=None):
        super().step()


class Deaf(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    def step(self, closure=None):
        pass


HOOKS = {
    "passes it on": lambda optimizer, closure: optimizer.step(closure=closure),
    "drops it": lambda optimizer, closure: optimizer.step(),
    "does nothing": lambda optimizer, closure: None,
    "calls it first": lambda optimizer, closure: (closure(), optimizer.step()),
}


def raises(optimizer, hook, precision, *callbacks):
    class Model(Toy):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            HOOKS[hook](optimizer, optimizer_closure)

    model = Model(mlp(), regression(2), optimizer=lambda module: optimizer(module.parameters(), lr=0.01))
    try:
        fit(model, *callbacks, precision=precision)
    except MisconfigurationException as error:
        return "closure hasn't been executed" in str(error)
    return False


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, DeafSGD, Deaf])
@pytest.mark.parametrize("hook", HOOKS)
def test_it_raises_exactly_where_unguarded_lightning_does(hook, optimizer, precision):
    optimizer_must_call = hook == "passes it on" and precision != "16-mixed"  # a plugin with a scaler calls it itself
    expected = hook in ("drops it", "does nothing") or (optimizer_must_call and optimizer is not torch.optim.SGD)
    assert raises(optimizer, hook, precision) == raises(optimizer, hook, precision, AmpGuard()) == expected
