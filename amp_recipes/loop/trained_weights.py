"""The weights whose gradients a plain loop checks, which for an adapter are few of the model's."""

from collections.abc import Iterable

from torch import Tensor

from amp_recipes.torch_hooks import private_tensors


class TrainedWeights:
    """A frozen weight joins the others as soon as it requires a gradient, and stays among them.

    Args:
        leaves_out_frozen: False on several ranks, whose lists must be equal even if one of them raises in a step.

    Attributes:
        all: Those that may have a gradient.
    """

    def __init__(self, weights: Iterable[Tensor], *, leaves_out_frozen: bool) -> None:
        self._leaves_out_frozen = leaves_out_frozen
        self.all: list[Tensor] = []
        self._frozen: list[Tensor] = []
        self.add(weights)

    def add(self, weights: Iterable[Tensor]) -> None:
        known = set(map(id, self.all))
        others = {id(weight): weight for weight in (*self._frozen, *weights) if id(weight) not in known}
        self._frozen = [weight for weight in others.values() if not weight.requires_grad and weight.grad is None]
        if not self._leaves_out_frozen or len(self._frozen) == len(known) + len(others):  # a step needs some weights
            self._frozen = []
        frozen = set(map(id, self._frozen))
        self.all += [weight for key, weight in others.items() if key not in frozen]

    def take_in_thawed(self) -> list[Tensor]:
        """Return the weights that were frozen until now."""
        before = len(self.all)
        if private_tensors.any_requires_grad(self._frozen):
            self.add(())
        return self.all[before:]
