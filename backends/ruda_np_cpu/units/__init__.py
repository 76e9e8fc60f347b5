"""bfloat16 products on the processor's matrix unit, with sums in float32.

A unit is one primitive: the product of a packed block of 32 rows and one of 32 columns. Packing,
edges and threading are the same for all of them, and the "plain" unit runs on any processor.
"""

from ruda_np_cpu.units.choice import MatrixUnitWarning, chosen_unit, unit_for
from ruda_np_cpu.units.instructions import BLOCK, SQUARE_WORDS
from ruda_np_cpu.units.kinds import Unit
from ruda_np_cpu.units.packing import blocks_in, pack_left, pack_right
from ruda_np_cpu.units.products import multiply_packed, operand_tile, product_on, product_with_rows

__all__ = [
    "BLOCK",
    "SQUARE_WORDS",
    "MatrixUnitWarning",
    "Unit",
    "blocks_in",
    "chosen_unit",
    "multiply_packed",
    "operand_tile",
    "pack_left",
    "pack_right",
    "product_on",
    "product_with_rows",
    "unit_for",
]
