import torch

from amp_recipes.numerics.nested import map_tensors


def test_a_tuple_with_a_constructor_of_its_own_keeps_its_class_and_attributes():
    class Pair(tuple):
        def __new__(cls, first, second, name):
            pair = super().__new__(cls, (first, second))
            pair.name = name
            return pair

    doubled = map_tensors(Pair(torch.ones(()), 3, "p"), lambda tensor: 2 * tensor)
    assert (type(doubled), doubled, doubled.name) == (Pair, (2, 3), "p")
