"""The Python in the manual runs."""

import ast
import re

import pytest

from tests.docs.pages import PAGES, Page, with_snippets


@pytest.mark.parametrize("page", with_snippets(peers=False), ids=repr)
def test_a_pages_snippets_run(page, tmp_path):
    page.run(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=repr)
def test_fragments_are_python_and_marks_are_known(page):
    for block in page.blocks("py"):
        ast.parse(block.text, f"{page}, block at line {block.line}")
    assert all(re.fullmatch(r"peers|\d+ ranks", mark) for mark in page.marks), page.marks


def test_snippets_share_names_and_a_failure_gives_the_pages_line(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("# A\n\n```python\nx = 0\n```\n\n- item\n\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(AssertionError, match=r"(?s)line 10,.*ZeroDivisionError"):
        Page(path).run(tmp_path)
