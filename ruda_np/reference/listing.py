"""The catalogue in words: for `ruda-np ref list`, and for the table in docs/ops.md."""

import inspect
import json
from collections.abc import Iterable

from ruda_np.autograd import trees
from ruda_np.reference.catalogue import families, family_records
from ruda_np.reference.records import OpRecord
from ruda_np.reference.stored_calls import options_of
from ruda_np.reference.sweeps import find_sweep
from ruda_np.reference.sweeps.spec import Size
from ruda_np.reference.tables import aligned


def call_form(record: OpRecord) -> str:
    """The op's signature, without annotations."""
    signature = inspect.signature(record.function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{record.name}{inspect.Signature(parameters)}"


def op_lines(records: Iterable[OpRecord]) -> list[str]:
    rows = [
        [
            record.name,
            str(len(record.cases)),
            ", ".join(inspect.signature(record.function).parameters),
        ]
        for record in sorted(records, key=lambda record: record.name)
    ]
    return aligned([["op", "cases", "arguments"], *rows])


def case_lines(record: OpRecord) -> list[str]:
    rows = []
    for case in record.cases:
        arguments = record.arguments(case)
        arrays = [f"{path} {list(x.shape)}" for path, x in trees.arrays(arguments).items()]
        options = [f"{name}={json.dumps(value)}" for name, value in options_of(arguments).items()]
        rows.append([case.name, "hard" if case.hard else "", ", ".join([*arrays, *options])])
    doc = inspect.getdoc(record.function) or ""
    cases = aligned([["case", "", "arguments"], *rows])
    return [call_form(record), "", doc, "", *cases, "", *sweep_lines(record)]


def sweep_lines(record: OpRecord) -> list[str]:
    """What `reference.check` runs besides the cases, and the names that its `limits` takes."""
    if (sweep := find_sweep(record)) is None:
        return []
    rows = [["swept", "", "values"]]
    for factor in sweep.factors:
        regular = list(dict.fromkeys((factor.usual, *factor.values)))
        if isinstance(factor, Size):
            regular = [factor.follows] if factor.follows else sorted(regular)
        text = ", ".join("default" if value is None else str(value) for value in regular)
        text += "; may be refused: " * bool(factor.optional) + ", ".join(map(str, factor.optional))
        if factor.values or factor.optional:
            rows.append([factor.name, "limit" if factor.name in sweep.limited() else "", text])
    rows += [["hard values", "", ", ".join(kind.name for kind in sweep.hard)]] * bool(sweep.hard)
    note = "reference.check sweeps these too. Its limits= takes each limit, and chunk_size."
    return [note, "", *aligned(rows), ""]


def op_tables() -> str:
    """Markdown: a table for each family, with PyTorch's equivalents and the differences."""
    lines = []
    for family in families():
        title = family.replace("_", " ").capitalize().replace("Moe", "MoE")
        lines += [f"### {title}", "", "| Op | PyTorch | Differences |", "|---|---|---|"]
        for record in family_records(family):
            torch = f"`{record.torch}`" if record.torch else "none"
            cells = f"`{call_form(record)}`", torch, record.differences
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)
