"""Products and quantizers of the block-scaled FP8 and FP4 formats."""
