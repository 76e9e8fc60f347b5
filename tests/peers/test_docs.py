"""The pages whose snippets need another framework or a download."""

import pytest

from tests.docs.pages import with_snippets


@pytest.mark.parametrize("page", with_snippets(peers=True), ids=repr)
def test_a_pages_snippets_run(page, tmp_path):
    page.run(tmp_path)
