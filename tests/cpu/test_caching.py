import fcntl
import runpy
import shutil
from unittest import mock

import numba
import pytest

from ruda_np_cpu.runtime import caching, jit
from tests.cpu.support import output_of, start_python

KERNEL = """
from ruda_np_cpu.runtime import jit, routine

@routine
def helper(x):
    return x + {constant}

@jit
def kernel(x):
    return 2 * helper(x)
"""
CALL = """
    import logging
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("ruda_np").setLevel("INFO")
    from example import kernel
    print("result", kernel({argument}))
"""
NOTICE = "ruda_np: Compiling CPU kernels"


def call(folder, argument, **variables):
    return start_python(CALL.format(argument=argument), folder, NUMBA_CACHE_DIR="", **variables)


def test_processes_that_start_together_compile_each_form_once(tmp_path):
    (tmp_path / "example.py").write_text(KERNEL.format(constant=1))
    outputs = [*map(output_of, [call(tmp_path, argument) for argument in (3, 3, 0.25)])]
    assert [output.split()[-1] for output in outputs] == ["8", "8", "2.5"]
    assert sum(output.count(NOTICE) for output in outputs) == 2
    assert output_of(call(tmp_path, "3), kernel(0.25")) == "result 8 2.5\n"

    (tmp_path / "example.py").write_text(KERNEL.format(constant=10))
    assert output_of(call(tmp_path, 3)).endswith("result 26\n")


def test_loading_a_kernel_does_not_wait_for_a_process_that_compiles(tmp_path):
    (tmp_path / "example.py").write_text(KERNEL.format(constant=1))
    output_of(call(tmp_path, 3))
    (path,) = tmp_path.rglob("*kernel*.lock")
    with path.open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        assert output_of(call(tmp_path, 3)) == "result 8\n"


def test_files_that_are_damaged_or_hold_an_older_kernel_are_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def result(constant):
        source = tmp_path / "example.py"
        source.write_text(f"def kernel(x):\n    return x + {constant}\n")
        caching.source_digest.cache_clear()
        caching._read_source.cache_clear()
        return jit(runpy.run_path(str(source))["kernel"])(0)

    assert result(1) == 1
    (data,), (index,) = tmp_path.rglob("*.nbc"), tmp_path.rglob("*.nbi")
    older = data.read_bytes()
    assert result(2) == 2
    newer = data.read_bytes()
    for file, content in (data, older), (data, newer[:100]), (index, b""):
        file.write_bytes(content)
        assert result(2) == 2
        assert file.read_bytes() != content


def test_a_changed_byte_anywhere_is_noticed_before_anything_is_unpickled(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (source := tmp_path / "example.py").write_text("def kernel(x):\n    return x + 1\n")
    function = runpy.run_path(str(source))["kernel"]
    assert jit(function)(1) == 2
    files, paths = caching.KernelCache(function)._cache_file, [*tmp_path.rglob("*.nb[ci]")]
    assert len(paths) == 2
    for path in paths:
        whole = path.read_bytes()
        assert files._load_data(path.name)
        with mock.patch("pickle.loads") as loads:
            for place in (*range(70), *range(70, len(whole), 97), len(whole) - 1):
                path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
                assert files._load_data(path.name) is None
        loads.assert_not_called()
        assert jit(function)(1) == 2
        assert files._load_data(path.name)
        assert f"{path} is damaged" in caplog.text


@pytest.mark.parametrize(("chosen", "has_home"), [("", True), ("", False), ("shared", True)])
def test_a_read_only_cache_is_used_and_new_kernels_go_elsewhere(tmp_path, chosen, has_home):
    (package := tmp_path / "package").mkdir()
    (package / "example.py").write_text(KERNEL.format(constant=1))
    home = tmp_path / "home"
    home.mkdir() if has_home else home.touch()
    places = {"NUMBA_CACHE_DIR": chosen and str(tmp_path / chosen), "XDG_CACHE_HOME": str(home)}

    def run(argument):
        code = CALL.format(argument=argument)
        return output_of(start_python(code, package, obey_modes=True, **places))

    assert NOTICE in run(3)
    for folder in {package, *(path.parent for path in tmp_path.rglob("*.nbc"))}:
        folder.chmod(0o555)
    output = run("3), print('loaded', flush=True), kernel(0.25")
    assert output.startswith(f"loaded\n{NOTICE}")
    assert (NOTICE in run("3), kernel(0.25")) != has_home


@pytest.mark.parametrize("has_home", [True, False])
def test_runs_where_the_source_folder_cannot_be_written(tmp_path, has_home):
    (tmp_path / "example.py").write_text(KERNEL.format(constant=1))
    (tmp_path / "__pycache__").touch()  # unlike a permission, a file in the way stops root too
    home = tmp_path / "home"
    home.mkdir() if has_home else home.touch()
    assert output_of(call(tmp_path, 3, HOME=str(home), XDG_CACHE_HOME=str(home))).endswith(
        "result 8\n"
    )
    assert any(tmp_path.rglob("*.nbc")) == has_home


def test_the_key_follows_every_module_that_a_kernel_is_built_from(tmp_path, monkeypatch):
    for package, folder in caching._FOLDERS.items():
        shutil.copytree(folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("__*__"))
        monkeypatch.setitem(caching._FOLDERS, package, tmp_path / folder.name)

    def key_after_changing(name):
        with next(tmp_path.glob(f"*/{name}")).open("a") as file:
            file.write("\n")
        caching._read_source.cache_clear()
        return caching.source_digest.__wrapped__(tmp_path / "ruda_np_cpu/kernels/_delta_chunk.py")

    key = key_after_changing("matmul/on_unit.py")
    assert key_after_changing("kernels/sums.py") == key
    own = "kernels/_delta_chunk.py", "kernels/_scan_tiles.py", "runtime/halves.py"
    assert len({key, *map(key_after_changing, own), key_after_changing("gated_delta.py")}) == 5
