"""GPT-2 with its dropout, and the fused head at two vocabularies."""

from collections.abc import Iterator

from bench.gpu.row import Row, Setting
from bench.gpu.rows._models import head_rows, step_row
from bench.gpu.shapes import GPT2, QWEN, SMALL_GPT2, SMALL_QWEN


def rows(setting: Setting) -> Iterator[Row]:
    gpt2, qwen = (SMALL_GPT2, SMALL_QWEN) if setting.small else (GPT2, QWEN)
    batch = (2, 24) if setting.small else (8, 1024)
    yield step_row(setting, "GPT-2 with dropout", gpt2, batch, muon=False)
    for config in (gpt2, qwen):
        yield from head_rows(setting, config, batch[0] * batch[1])
