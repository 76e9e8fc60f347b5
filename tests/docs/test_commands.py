"""Every `ruda-np` command line in the manual is one that the command understands."""

import re
import shlex
from typing import Literal, get_args, get_origin

import pytest
import typer

from ruda_np.cli._app import build_app
from tests.docs.pages import PAGES
from tests.support.flags import value_type

_CALL = re.compile(r"(?:(?<![\w'\"-])ruda-np|-m ruda_np) +(?=[a-z-])(.*)")
_PLACEHOLDER = re.compile(r"[A-Z_]+|\$.*")


def command_lines(page):
    """Each as its arguments, and whether it is whole: inline code may only mention a flag."""
    lines = [(code, False) for code in re.findall(r"`([^`]+)`", page.prose)]
    for block in page.blocks("sh", "bash", "shell", "console", ""):
        for line in block.text.replace("\\\n", " ").splitlines():
            # Next to its output, a command has a prompt.
            if block.language not in ("console", "") or line.startswith("$ "):
                lines.append((line, True))
    for line, whole in lines:
        for part in re.split(r" (?:&&|\|\|?|2?>>?) |; | &$", line.replace("\n", " ")):
            if call := _CALL.search(part):
                yield shlex.split(call[1], comments=True), whole and "..." not in call[1]


def parse(arguments, whole):
    command = build_app()
    while arguments and hasattr(command, "commands") and not arguments[0].startswith("-"):
        name, *arguments = arguments
        assert name in command.commands, f"there is no command {name!r}"
        command = command.commands[name]
    if whole and not {"--help", "--version"} & {*arguments}:
        command.make_context("ruda-np", list(arguments))
        return
    flags = {name: each for each in command.params for name in (*each.opts, *each.secondary_opts)}
    for word, value in zip(arguments, [*arguments[1:], ""], strict=False):
        if word.startswith("--") and word != "--help":
            assert word in flags, f"there is no flag {word}"
            kind = value_type(flags[word])
            if get_origin(kind) is Literal and value and not _PLACEHOLDER.fullmatch(value):
                assert {*value.replace("\\", "").split("|")} <= {*get_args(kind)}, f"{word} {value}"


@pytest.mark.parametrize("page", PAGES, ids=repr)
def test_command_lines_parse(page):
    for arguments, whole in command_lines(page):
        try:
            parse(arguments, whole)
        except (AssertionError, typer.TyperException) as error:
            pytest.fail(f"ruda-np {shlex.join(arguments)}: {error}")


def test_the_manual_shows_every_command():
    shown = {arguments[0] for page in PAGES for arguments, _ in command_lines(page)}
    assert {*build_app().commands} - shown == set()


@pytest.mark.parametrize(
    ("line", "whole"),
    [
        ("trian", False),
        ("train --stesp", False),
        ("train --dtype float8", False),
        ("train --steps 3", True),
        ("train --out a --steps many", True),
        ("ref compare only-one", True),
    ],
)
def test_a_wrong_line_is_found(line, whole):
    with pytest.raises((AssertionError, typer.TyperException)):
        parse(line.split(), whole)


@pytest.mark.parametrize("page", PAGES, ids=repr)
def test_no_mpirun_line_leaves_cores_idle(page):
    for block in page.blocks("sh", "bash"):
        for line in re.findall(r"^mpirun .*", block.text.replace("\\\n", " "), re.MULTILINE):
            assert re.search("--bind-to|--map-by|--device cuda", line), "add --bind-to none"
