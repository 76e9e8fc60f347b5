from pathlib import Path

from ruda_np.reference.listing import op_tables

PAGE = Path(__file__).parents[2] / "docs/ops.md"
MARK = "<!-- Made from the catalogue: python -m tests.reference.test_op_table -->\n\n"


def test_the_docs_hold_the_catalogues_table():
    assert PAGE.read_text().partition(MARK)[2] == op_tables(), MARK


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + op_tables())
