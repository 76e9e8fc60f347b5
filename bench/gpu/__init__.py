"""Benchmarks on a real GPU: `make bench-gpu`."""
