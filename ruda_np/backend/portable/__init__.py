"""Portable kernels: written on `backend.xp`, to be read and to be right in float64.

Kernels check nothing. They take any strides, leave their inputs unmodified unless their name says
otherwise, compute half precision in float32, and use only what both NumPy and CuPy offer.
"""
