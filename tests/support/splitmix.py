"""SplitMix64 on Python integers, to judge dropout masks by."""

_WORD = 2**64


def output(state, n):
    """Output n, counted from 0, of the generator that starts in `state`."""
    z = (state + (n + 1) * 0x9E3779B97F4A7C15) % _WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % _WORD
    return z ^ z >> 31


def is_kept(state, n, p):
    return output(state, n) >= p * _WORD
