"""Convolutions, pools, recurrent scans and grouped products, each with its backward."""

from typing import Any

import numpy as np

from bench.row import Comparison
from bench.rows._nodes import Shapes, node_row
from ruda_np import ops


def _same_name(
    name: str, op: str, shapes: Shapes, peer_options: Any = (), **options: Any
) -> Comparison:
    settings = "".join(f", {key} {value}" for key, value in options.items())
    sizes = " by ".join("×".join(map(str, shape)) for shape in shapes[:2])
    return node_row(
        name,
        f"{op}, {sizes}{settings}",
        shapes,
        lambda *arrays: getattr(ops, op)(*arrays, **options),
        lambda torch, *arrays: getattr(torch.nn.functional, op)(
            *arrays, **options, **dict(peer_options)
        ),
        compiles=not op.startswith("conv"),
    )


def _convolution(
    name: str, x: tuple[int, ...], weight: tuple[int, ...], **options: int
) -> Comparison:
    return _same_name(name, f"conv{len(x) - 2}d", [x, weight, weight[:1]], **options)


def _recurrent(kind: str, blocks: int, batch: int, steps: int, size: int) -> Comparison:
    """With the input's projection, which PyTorch's op includes."""
    width, scan = blocks * size, getattr(ops, f"{kind}_scan")

    def ours(x: Any, weight_ih: Any, weight_hh: Any, bias_ih: Any, bias_hh: Any) -> Any:
        result = scan(ops.linear(x, weight_ih, bias_ih), weight_hh, bias_hh)
        return result.states if kind == "lstm" else result

    def theirs(torch: Any, x: Any, *weights: Any) -> Any:
        op, zeros = getattr(torch, kind.replace("rnn", "rnn_tanh")), x.new_zeros(1, len(x), size)
        return op(
            x, (zeros, zeros) if kind == "lstm" else zeros, weights, True, 1, 0.0, True, False, True
        )[0]

    shapes = [(batch, steps, size), (width, size), (width, size), (width,), (width,)]
    title = f"{kind.upper()} layer, B={batch} S={steps} H={size}"
    return node_row(
        f"{kind}_scan",
        title,
        shapes,
        ours,
        theirs,
        12 * batch * steps * width * size,
        compiles=False,
    )


def _grouped_gemm(rows: int, experts: int, outputs: int, inputs: int) -> Comparison:
    def counts(x: Any) -> Any:
        rng = np.random.default_rng(0)
        return rng.multinomial(len(x), rng.dirichlet([4.0] * experts))

    def ours(x: Any, weight: Any) -> Any:
        return ops.grouped_gemm_m(x, weight, np.cumsum([0, *counts(x)]))

    def theirs(torch: Any, x: Any, weight: Any) -> Any:
        ends = torch.from_numpy(counts(x).cumsum().astype(np.int32))
        return torch.nn.functional.grouped_mm(x, weight.mT, offs=ends)

    title = f"grouped_gemm_m, {rows} rows on {experts} experts of {outputs}×{inputs}"
    shapes = [(rows, inputs), (experts, outputs, inputs)]
    return node_row(
        "grouped_gemm", title, shapes, ours, theirs, 6 * rows * outputs * inputs, compiles=False
    )


_MAPS = (16, 64, 56, 56)

ROWS = [
    _convolution("conv2d", _MAPS, (64, 64, 3, 3), padding=1),
    _convolution("conv2d_deep", (32, 512, 7, 7), (512, 512, 3, 3), padding=1),
    _convolution("conv2d_strided", _MAPS, (128, 64, 3, 3), stride=2, padding=1),
    _convolution("conv2d_stem", (8, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
    _convolution("conv2d_pointwise", (16, 256, 28, 28), (128, 256, 1, 1)),
    _convolution("conv2d_depthwise", (16, 192, 28, 28), (192, 1, 3, 3), padding=1, groups=192),
    _convolution("conv1d", (8, 128, 2048), (128, 128, 3), padding=2, dilation=2),
    _same_name(
        "conv_transpose1d",
        "conv_transpose1d",
        [(8, 128, 512), (128, 64, 8), (64,)],
        stride=4,
        padding=2,
    ),
    _same_name(
        "conv_transpose2d",
        "conv_transpose2d",
        [(16, 128, 16, 16), (128, 64, 4, 4), (64,)],
        stride=2,
        padding=1,
    ),
    _same_name("max_pool2d", "max_pool2d", [_MAPS], kernel_size=3, stride=2, padding=1),
    _same_name("avg_pool2d", "avg_pool2d", [_MAPS], {"count_include_pad": False}, kernel_size=2),
    _same_name("global_pool", "adaptive_avg_pool2d", [(32, 2048, 7, 7)], output_size=1),
    node_row(
        "upsample2d",
        "upsample2d, 16×64×28×28, bilinear by 2",
        [(16, 64, 28, 28)],
        lambda x: ops.upsample2d(x, 2, "bilinear"),
        lambda torch, x: torch.nn.functional.interpolate(x, scale_factor=2, mode="bilinear"),
    ),
    _recurrent("lstm", 4, batch=32, steps=128, size=256),
    _recurrent("gru", 3, batch=32, steps=128, size=256),
    _recurrent("rnn", 1, batch=32, steps=128, size=256),
    _grouped_gemm(rows=4096, experts=16, outputs=1024, inputs=512),
]
