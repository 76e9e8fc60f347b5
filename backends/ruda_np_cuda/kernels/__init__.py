"""The CUDA forms of the portable kernels: a module for each family, beside its sources."""
