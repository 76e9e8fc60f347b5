"""Public names, signatures, flags and environment variables change only on purpose."""

import difflib

import pytest

from tests.surface.describe import PARTS, SNAPSHOTS, describe, signature


@pytest.mark.parametrize("part", PARTS)
def test_the_surface_is_the_recorded_one(part):
    recorded = (SNAPSHOTS / f"{part}.txt").read_text(encoding="utf-8").splitlines()
    changes = "\n".join(difflib.unified_diff(recorded, describe(part).splitlines(), n=1))
    assert not changes, (
        f"{changes}\n\nWhat was released must keep working, so only add to it. "
        "To record this change, run: python -m tests.surface.describe"
    )


def test_no_recorded_part_has_gone():
    assert {path.stem for path in SNAPSHOTS.iterdir()} == {*PARTS}


def test_a_signature_keeps_kinds_and_defaults():
    def function(a: int, /, b=(1.0,), *rest, c: str = "x", d, **options) -> int: ...

    assert signature(function) == "(a, /, b=(1.0,), *rest, c='x', d, **options)"
