"""The ops' sweeps. Each module has its `SWEEPS`, by the op's name."""
