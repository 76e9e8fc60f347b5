"""CuPy's own cache class reads and writes the folder that the backend picks. It needs no GPU."""

import pytest

from tests.cpu.support import output_of, start_python

SCRIPT = """
    from ruda_np_cuda.kernel_cache import make_writable
    make_writable()
    from cupy.cuda.compiler import _kernel_cache_backend as cache
    print([cache.load(name) for name in ("old", "damaged", "new")])
    cache.save("{}", b"first", "")
    cache.save("damaged", b"second", "")
"""


@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_cache_is_used_and_damage_is_noticed(tmp_path, has_home):
    shared, home = tmp_path / "shared", tmp_path / "home"
    home.mkdir() if has_home else home.touch()

    def run(name):
        places = {"CUPY_CACHE_DIR": str(shared), "XDG_CACHE_HOME": str(home)}
        return output_of(start_python(SCRIPT.format(name), obey_modes=True, **places)).strip()

    assert run("old") == "[None, None, None]"
    (shared / "damaged").write_bytes((shared / "damaged").read_bytes()[:-1] + b"!")
    shared.chmod(0o555)
    assert run("new") == "[b'first', None, None]"
    if has_home:
        assert run("new") == "[b'first', b'second', b'first']"
