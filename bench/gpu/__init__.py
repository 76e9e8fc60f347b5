"""The tests and benchmarks on a real GPU, in one command: `make gpu-verdict`."""
