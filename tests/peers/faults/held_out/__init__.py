"""Planted faults that the checker first met when it was finished; see docs/checking.md."""

from . import attention, local, losses, optimizers, products, rows, scans

FAULTS = [
    fault
    for family in (attention, scans, local, rows, losses, products, optimizers)
    for fault in family.FAULTS
]
