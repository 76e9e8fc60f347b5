"""`ruda-np ref`: test vectors for checking another stack."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ruda_np.cli._assignments import assignments, literal, sizes, sizes_or_range
from ruda_np.cli._errors import bad_input
from ruda_np.cli._options import DTypeName, path_argument, path_option
from ruda_np.cli._outputs import require_free, require_png
from ruda_np.cli._trace import trace
from ruda_np.comm import world
from ruda_np.comm.console import say

app = typer.Typer(help="Check another stack's numbers with test vectors.")

_Ops = Annotated[
    list[str] | None,
    typer.Option("--op", metavar="NAME", help="An op from `ref list`; repeats. Default: all."),
]
_Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing files.")]


@app.command("list")
def list_ops(op: _Ops = None) -> None:
    """List the ops that have vectors, or with --op, their cases."""
    from ruda_np.reference import all_records, find_record
    from ruda_np.reference.listing import case_lines, op_lines

    with bad_input():
        records = [find_record(name) for name in op or ()]
    lines = [line for record in records for line in case_lines(record)]
    say("\n".join(lines or op_lines(all_records().values())))


@app.command()
def export(
    out: Annotated[Path, path_option(metavar="DIR", help="Gets DIR/<op>/<case>.safetensors.")],
    op: _Ops = None,
    dtype: Annotated[
        Literal[DTypeName, "tf32"],
        typer.Option(help="The inputs' dtype. tf32 is float32, with budgets for TF32 products."),
    ] = "float32",
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, help="Draws the inputs and cotangents.")
    ] = 0,
    hard: Annotated[bool, typer.Option(help="Include the cases chosen to break kernels.")] = True,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace all older vectors of these ops.")
    ] = False,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZES", help="An array's shape, as q=1,8,4096,64; repeats."),
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An option of the op, as causal=true; repeats."),
    ] = None,
    sweep: Annotated[
        bool, typer.Option(help="Add cases at real sizes, or hard values at --shape.")
    ] = False,
    limit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=SIZES", help="Sizes that your kernel takes, as head_size=64,128; repeats."
        ),
    ] = None,
    format: Annotated[
        int, typer.Option(metavar="N", min=1, max=2, help="1 is for a harness of that format.")
    ] = 2,
) -> None:
    """Write inputs and cotangents, with the expected results and gradients and their budgets."""
    from ruda_np.reference import export_vectors

    def write() -> int:
        written = export_vectors(
            out,
            op,
            dtype=dtype,
            hard=hard,
            seed=seed,
            overwrite=overwrite,
            shapes=assignments("--shape", shape, sizes, "q=1,8,4096,64"),
            inputs=assignments("--option", option, literal, "causal=true"),
            sweep=sweep,
            limits=assignments("--limit", limit, sizes_or_range, "head_size=64,128 or =1..256"),
            format=format,
        )
        return len(written)

    with bad_input():
        count = world().run_on_root(write)
    say(f"Wrote {count} {dtype} vectors to {out}.")


@app.command()
def compare(
    expected_dir: Annotated[Path, path_argument("EXPECTED_DIR", "What `ref export` wrote.")],
    candidate_dir: Annotated[
        Path, path_argument("CANDIDATE_DIR", "Your out.* and grad.*, by the same names.")
    ],
    op: _Ops = None,
    gradients: Annotated[bool, typer.Option(help="Require and judge the gradients.")] = True,
    all_tensors: Annotated[bool, typer.Option("--all", help="Show every tensor.")] = False,
    json: Annotated[
        Path | None, path_option("--report", metavar="FILE", help="Write the report as JSON.")
    ] = None,
    png: Annotated[
        Path | None, path_option("--error-map", metavar="FILE", help="Draw the errors as a PNG.")
    ] = None,
    overwrite: _Overwrite = False,
) -> None:
    """Judge your results. Exits 0 for agreement, 1 for a mismatch and 2 for unusable input."""
    from ruda_np.reference import compare_vectors

    def judge() -> bool:
        if png:
            require_png("--error-map", png)
        for path in filter(None, (json, png)):
            require_free(path, overwrite=overwrite)
        report = compare_vectors(expected_dir, candidate_dir, op_names=op, gradients=gradients)
        say(report.table(all_tensors=all_tensors))
        if json:
            json.parent.mkdir(parents=True, exist_ok=True)
            json.write_text(report.to_json() + "\n", encoding="utf-8")
        if png:
            png.parent.mkdir(parents=True, exist_ok=True)
            report.save_error_map(png)
        return report.passed

    with bad_input():
        passed = world().run_on_root(judge)
    raise typer.Exit(0 if passed else 1)


app.command()(trace)
