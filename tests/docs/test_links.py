"""The manual's links lead somewhere."""

import re

import pytest

from tests.docs.pages import PAGES, Page


def dead_links(page):
    dead = []
    for link in page.links():
        if re.match(r"\w+:", link):
            continue
        name, _, anchor = link.partition("#")
        target = page.path.parent / name if name else page.path
        if not target.exists() or (anchor and anchor not in Page(target).anchors()):
            dead.append(link)
    return dead


@pytest.mark.parametrize("page", PAGES, ids=repr)
def test_relative_links_resolve(page):
    assert dead_links(page) == []


def test_the_readme_leads_to_every_page():
    readme, *pages = PAGES
    linked = {link.partition("#")[0] for link in readme.links()}
    assert {f"docs/{page}" for page in pages} - linked == set()


def test_a_dead_link_is_found(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("# The `top`\n[a](#the-top) [b](page.md#end) [c](gone.md) `x[0](y)`\n")
    assert dead_links(Page(path)) == ["page.md#end", "gone.md"]
