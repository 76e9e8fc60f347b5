"""docs/ops.md holds the generated tables. Run this module to renew them."""

import re
from pathlib import Path

from ruda_np.arrays.table import NAMES
from ruda_np.reference.listing import op_tables

PAGE = Path(__file__).parents[2] / "docs/ops.md"
MARK = "<!-- Made from the catalogue: python -m tests.reference.test_op_table -->\n\n"
NUMPY_TABLE = re.compile(r"(?<=\| Kind \| Functions of `np` \|\n\|---\|---\|\n)(\|.*\n)*")


def numpy_rows():
    kinds = {}
    for name in sorted(NAMES):
        kinds.setdefault(NAMES[name].capitalize(), []).append(f"`{name}`")
    return "".join(f"| {kind} | {', '.join(kinds[kind])} |\n" for kind in sorted(kinds))


def test_the_docs_hold_the_catalogues_table():
    assert PAGE.read_text().partition(MARK)[2] == op_tables(), MARK


def test_the_docs_list_the_numpy_functions():
    assert NUMPY_TABLE.search(PAGE.read_text())[0] == numpy_rows(), MARK


if __name__ == "__main__":
    prose = NUMPY_TABLE.sub(numpy_rows(), PAGE.read_text().partition(MARK)[0])
    PAGE.write_text(prose + MARK + op_tables())
