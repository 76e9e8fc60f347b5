"""NumPy's functions on Tensors, under NumPy's signatures. Each module adds its own to the table."""

from ruda_np.arrays.functions import elementwise, linalg, products, reductions, shapes, statistics

__all__ = ["elementwise", "linalg", "products", "reductions", "shapes", "statistics"]
