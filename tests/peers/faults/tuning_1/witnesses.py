"""Seeded inputs, and the entry of a fault with those on which it shows."""

from functools import partial

import torch


def planter(registry, kernel, inputs):
    """`plant(name, **settings)` enters a fault that shows on `inputs(**settings)`.

    It gives the name back, for the kernel to compare with. A kernel is named as its op is.
    """

    def plant(name, *, side_effect=False, **settings):
        witness = partial(inputs, **settings)
        registry.plant(kernel.__name__, kernel, name, witness, side_effect=side_effect)
        return name

    return plant


class Draws:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def uniform(self, low, high, *shape):
        return low + (high - low) * torch.rand(shape, generator=self.generator, dtype=torch.float64)

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator)


def offsets_of(lengths):
    return None if lengths is None else torch.tensor([0, *lengths]).cumsum(0)


def stored_transposed(x, first, second):
    """The same values, with two axes swapped in memory."""
    return x.transpose(first, second).contiguous().transpose(first, second)


def given(**arguments):
    return {name: value for name, value in arguments.items() if value is not None}
