"""As a kernel goes about it: a product for each block of K, then that block's scales."""


def _by_blocks(a, a_scales, b, b_scales, width):
    blocks = zip(a.split(width, 1), a_scales.T, b.split(width, 1), b_scales.T, strict=True)
    return sum(x @ y.T * x_scale.outer(y_scale) for x, x_scale, y, y_scale in blocks)


def fp8_block_matmul(a, a_scales, b, b_scales):
    return _by_blocks(a, a_scales, b, b_scales.repeat_interleave(128, 0)[: len(b)], 128)


def mxfp8_matmul(a, a_scales, b, b_scales):
    return _by_blocks(a, a_scales, b, b_scales, 32)


mxfp4_matmul = mxfp8_matmul


def nvfp4_matmul(a, a_scales, b, b_scales, *, tensor_scale=1.0):
    return _by_blocks(a, a_scales, b, b_scales, 16) * tensor_scale
