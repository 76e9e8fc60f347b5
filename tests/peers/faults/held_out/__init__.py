"""Planted faults that measure the checker. Nothing in it may be tuned on them."""

from . import attention, local, losses, optimizers, products, rows, scans

FAULTS = [
    fault
    for family in (attention, scans, local, rows, losses, products, optimizers)
    for fault in family.FAULTS
]
