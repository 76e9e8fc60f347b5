import pytest

from ruda_np.data.cache import open_corpus
from ruda_np.data.documents import Reading
from ruda_np.models import ByteTokenizer


@pytest.fixture
def read(tmp_path):
    """The corpus of some names in `tmp_path`."""

    def read(*patterns, tokenizer=None, outside=(), held_out=(), for_evaluation=False, **reading):
        return open_corpus(
            [str(tmp_path / pattern) for pattern in patterns],
            tokenizer or ByteTokenizer(),
            Reading(**reading),
            cache_dir=str(tmp_path / "cache"),
            outside=outside,
            held_out=held_out,
            for_evaluation=for_evaluation,
        )

    return read
