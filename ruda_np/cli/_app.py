"""Finds the commands, runs one, and turns its outcome into an exit status."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from ruda_np import __version__
from ruda_np.cli._errors import CommandError, InputError, fail_together
from ruda_np.comm.console import output, say

_HELP_ORDER = (
    *("train", "dpo", "distill", "generate", "chat", "eval"),
    *("export", "plot", "diff", "ref", "doctor"),
)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    message = None
    with output():
        try:
            status = build_app()(arguments, prog_name="ruda-np", standalone_mode=False)
        except typer.TyperException as error:
            command = getattr(getattr(error, "ctx", None), "command_path", "ruda-np")
            message = f"{error.format_message().rstrip('.')}; see `{command} --help`"
            status = InputError.status
        except CommandError as error:
            message, status = str(error), error.status
        except MemoryError:
            message = "out of memory; use a smaller model or batch, or more machines"
            status = CommandError.status
        if status:
            fail_together(message)
    sys.exit(status or 0)


def build_app() -> typer.core.TyperGroup:
    """A module has a function `command`, or a Typer `app` of subcommands."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = [module.name for module in modules if not module.name.startswith("_")]
    for name in sorted(names, key=_HELP_ORDER.index):
        module = importlib.import_module(f"{__package__}.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name, cls=_Command)(module.command)
    return typer.main.get_group(app)


class _Command(typer.core.TyperCommand):
    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Stray words mostly come from a shell that has split one flag's value."""
        if stray := super().parse_args(ctx, args):
            ctx.fail(
                f"{stray[0]!r} follows no flag; a flag takes one value, so put quotes round a "
                "glob or a text"
            )
        return stray

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Plain help ignores `rich_help_panel`, and rich help reads every text as markup."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                panel = getattr(parameter, "rich_help_panel", None)
                title = panel or f"{parameter.param_type_name.title()}s"
                sections.setdefault(title, []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=22)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"ruda-np {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train neural networks on NumPy or CuPy, in one process or under mpirun.

    To start: mpirun --bind-to none -n 2 ruda-np train --out runs/first
    """
