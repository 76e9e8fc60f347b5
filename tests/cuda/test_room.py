"""A run that cannot fit on the GPU."""

from unittest import mock

from ruda_np.backend import get_backend
from tests.cli.support import refusal


def test_the_gpu_s_memory_and_the_pool_s_limit_are_what_count(tmp_path):
    train, backend = ("train", "--device", "cuda", "--out", tmp_path / "run"), get_backend("cuda")
    found = refusal(*train, "--hidden-size", 16384, "--layers", 64)
    assert f"but GPU {backend.gpu.id} has {backend.gpu.mem_info[1] / 1e9:.1f} GB" in found
    pool = mock.Mock(get_limit=lambda: 10**6)
    with mock.patch.object(backend.xp, "get_default_memory_pool", return_value=pool):
        assert "CuPy's memory pool is limited to 1.0 MB" in refusal(*train)
