"""Rules that hold for the flags of all commands."""

import subprocess
import sys
from pathlib import Path

import pytest

import ruda_np as rn
from ruda_np.cli._app import build_app
from tests.cli.support import TINY, refusal, succeed
from tests.support.flags import value_type


def commands(group):
    yield group
    for command in getattr(group, "commands", {}).values():
        yield from commands(command)


def test_a_switch_has_a_no_twin_unless_it_asks_for_one_action():
    flags = [flag for command in commands(build_app()) for flag in command.params]
    switches = [flag for flag in flags if getattr(flag, "is_flag", False)]
    single = {flag.opts[0] for flag in switches if not flag.secondary_opts}
    assert single == {"--resume", "--overwrite", "--adapter", "--json", "--all", "--version"}


def test_every_path_flag_expands_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    found = []
    for command in commands(build_app()):
        paths = [f for f in command.params if f.required or value_type(f) in (Path, list[Path])]
        words = [f"{f.opts[0]}=~/x" if f.param_type_name == "option" else "~/x" for f in paths]
        if words:
            values = command.make_context("ruda-np", words).params
            found += [values[f.name][0] if f.nargs == -1 else values[f.name] for f in paths]
    assert len(found) > 10
    assert set(map(str, found)) == {"/home/me/x"}


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch, documents):
    home = tmp_path / "home"
    home.mkdir()
    (home / "text.jsonl").symlink_to(documents)
    (home / "my.toml").write_text('data = "~/*.jsonl"\ncache_dir = "~/cache"\n')
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    succeed("train", "--out=~/run", "--config=~/my.toml", *TINY, "--steps", 1)
    succeed("eval", "--model=~/run", "--data=~/text.jsonl", "--eval-rows", 1)
    assert list(tmp_path.iterdir()) == [home]
    assert {path.name for path in home.iterdir()} == {"text.jsonl", "my.toml", "run", "cache"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "--out", ""), "'--out': it is empty"),
        (("generate", "--model", ""), "'--model': it is empty"),
        (("train", "--out", "run", "--data", "~$lock.txt"), "--data: no file"),
        (("train", "--out", "run", "--data", "a", "b"), "'b' follows no flag; a flag takes one"),
        (("ref", "compare", "a", "b", "--error-map", "a.pdf"), "a name that ends in .png"),
        (("ref", "compare", "a", "b", "--report", ".", "--overwrite"), ". is a folder"),
    ],
)
def test_a_slip_of_the_shell_is_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(*arguments)
    assert not list(tmp_path.iterdir())


def test_help_loads_nothing_heavy():
    program = (
        "import atexit, sys; from ruda_np.cli import main; "
        "atexit.register(lambda: print('loaded:', *sys.modules)); main(['train', '--help'])"
    )
    out = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    text, loaded = out.stdout.split("loaded:")
    assert "--tensor-parallel N" in text
    assert not {"numba", "scipy", "mpi4py", "matplotlib", "ruda_np.models"} & set(loaded.split())
    assert succeed("--version") == f"ruda-np {rn.__version__}\n"
