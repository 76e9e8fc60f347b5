"""Turn a kernel's table of faults into entries of the registry, and draw their witnesses."""

import functools

import torch

from ..planting import Registry

SIDE_EFFECT = True


def planted(op, kernel, **rows):
    """Each row is `tag=(sentence, witness[, SIDE_EFFECT])`. The kernel's code tests the tag."""
    tags = {None: None} | {row[0]: tag for tag, row in rows.items()}

    @functools.wraps(kernel)
    def by_sentence(fault, *arguments, **options):
        return kernel(tags[fault], *arguments, **options)

    faults = Registry()
    for sentence, witness, *marks in rows.values():
        faults.plant(op, by_sentence, sentence, witness, side_effect=SIDE_EFFECT in marks)
    return faults


class Draws:
    def __init__(self):
        # Not 0, from which `size_of` draws its cotangents: they would equal the first input.
        self.generator = torch.Generator().manual_seed(1729)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator, dtype=torch.float64)

    def integers(self, limit, *shape):
        return torch.randint(limit, shape, generator=self.generator)


def witnesses(build):
    """Make `build(draw, ...)` a maker of witnesses, each of which draws afresh from one seed."""
    return lambda *sizes, **options: lambda: build(Draws(), *sizes, **options)


def offsets(cuts):
    return None if cuts is None else torch.tensor(cuts, dtype=torch.int32)


def given(**arguments):
    return {name: value for name, value in arguments.items() if value is not None}
