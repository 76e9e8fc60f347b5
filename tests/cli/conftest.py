import json

import pytest

from ruda_np.training.documents import builtin_text
from tests.cli.support import TINY, succeed


@pytest.fixture(scope="module", autouse=True)
def _own_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        cache = tmp_path_factory.mktemp("tokens")
        patch.setenv("XDG_CACHE_HOME", str(cache))
        yield


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    """JSON Lines of documents so short that most rows hold several."""
    path = tmp_path_factory.mktemp("data") / "documents.jsonl"
    words = builtin_text().split()[:600]
    texts = (" ".join(words[start : start + 2]) for start in range(0, len(words), 2))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run. Tests leave it as it is."""
    run = tmp_path_factory.mktemp("trained") / "run"
    succeed("train", "--out", run, *TINY, "--steps", 40, "--batch-size", 8, "--lr", 0.02)
    return run
