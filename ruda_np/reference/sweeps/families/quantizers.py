"""Quantizers to the block-scaled formats."""

from ruda_np.reference.catalogue.block_scaled.quantizers import off_ties
from ruda_np.reference.sweeps import spec, values
from ruda_np.reference.sweeps.spec import Dims, Hard, Option, Size, Sweep, axis


def _quantizer(*options: Option) -> Sweep:
    """Hard values keep their significands, or honest kernels would part at the ties."""
    widths = (384, 896, 2048, 7168)
    return Sweep(
        [
            Size("width", 128, widths, optional=(1030,), read=axis("x", 1), large=896),
            spec.rows(axis("x", 0), 1, 31, 128, 257, 2049),
            *options,
        ],
        lambda p: {"x": Dims(p.rows, p.width)},
        {"x": lambda rng, shape, _: off_ties(rng.normal(size=shape))},
        [Hard("large_values", {"x": values.times(2.0**10)})],
        also=[{"rows": 257, "width": 896}],
        work=lambda p: p.rows * p.width,
        cap=400_000,
    )


_RULE = Option("scale_rule", None, ("ceil", "even"))

SWEEPS = {
    "fp8_block_quantize": _quantizer(
        Option("block_rows", None, (128,)), Option("power_of_two", None, (True,))
    ),
    "mxfp8_quantize": _quantizer(_RULE),
    "mxfp4_quantize": _quantizer(_RULE),
    "nvfp4_quantize": _quantizer(Option("tensor_scale", None, (257 * 2.0**-15,))),
}
