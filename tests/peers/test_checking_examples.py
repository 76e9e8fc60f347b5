import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_pytorch_kernel_passes(capsys):
    runpy.run_path(str(EXAMPLES / "check_torch_kernel.py"))
    assert capsys.readouterr().out.count("PASSED") == 2


def test_the_fault_in_the_jax_kernel_is_located(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "check_jax_kernel.py"))
    assert "first wrong at step 64" in capsys.readouterr().out
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
