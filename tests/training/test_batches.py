from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ruda_np.data.batches import IGNORED
from ruda_np.data.corpus import Corpus
from ruda_np.data.datasets import spread
from ruda_np.data.dividing import split, whole
from ruda_np.data.examples import pack


def counting(count, starts=(0,)):
    """Each token is its own position."""
    return Corpus("text.txt", np.arange(count), np.array(starts), "")


def test_rows_end_their_documents_and_the_last_is_padded():
    windows = whole(counting(11, starts=(0, 2, 4, 7)), 4)
    batch = windows.take(range(len(windows)))
    assert batch.tokens.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 0]]
    assert batch.labels.tolist() == [
        [1, IGNORED, 3, IGNORED],
        [5, 6, IGNORED, 8],
        [9, 10, IGNORED, IGNORED],
    ]
    assert batch.cu_seqlens.tolist() == [0, 2, 4, 7, 8, 12]
    assert batch.target_count == 11 - 4


def test_rows_within_one_document_and_no_rows_need_no_offsets():
    windows = whole(counting(11, starts=(0, 4)), 4)
    assert windows.take([0, 1]).cu_seqlens is None
    assert windows.take([]).tokens.shape == (0, 4)


@pytest.mark.parametrize("count", [10, 11, 17, 100, 1000])
def test_training_never_sees_the_held_out_end(count):
    training, held_out = split(counting(count), 4, 0.1)
    seen = np.concatenate([targets(training, epoch, 3) for epoch in range(3)])
    unseen = held_out.take(range(len(held_out)))
    assert seen.max() + 1 == unseen.tokens[0, 0] == count - max(5, count // 10)
    assert unseen.labels.max() == count - 1


def epoch_of(rows, epoch, batch_size, seed=0):
    steps = rows.steps_per_epoch(batch_size)
    first = epoch * steps
    return [
        rows.training_batch(seed, first + n, batch_size, range(batch_size)) for n in range(steps)
    ]


def targets(rows, *arguments):
    return np.concatenate([b.labels[b.labels != IGNORED] for b in epoch_of(rows, *arguments)])


def documents_of(batch):
    rows, length = batch.tokens.shape
    edges = np.arange(rows + 1) * length if batch.cu_seqlens is None else batch.cu_seqlens
    return zip(*(np.split(x.reshape(-1), edges[1:-1]) for x in batch[:2]), strict=True)


@given(st.integers(2, 200), st.sets(st.integers(1, 199)), *[st.integers(1, 9)] * 3)
def test_an_epoch_has_every_target_once_after_tokens_of_its_own_document(
    count, starts, length, batch_size, epoch
):
    starts = sorted({0, *(start for start in starts if start < count)})
    windows = split(counting(count, starts), min(length, count - 1), 0)[0]
    assert sorted(targets(windows, epoch, batch_size)) == sorted({*range(count)} - {*starts})
    for batch in epoch_of(windows, epoch, batch_size):
        for tokens, labels in documents_of(batch):
            for place in np.flatnonzero(labels != IGNORED):
                assert labels[place] == tokens[place] + 1 == tokens[0] + place + 1
                assert not {*tokens[1 : place + 1]} & {*starts}


def test_epochs_and_seeds_have_orders_and_cuts_of_their_own():
    windows = whole(counting(1001), 10)
    first, second, other = (targets(windows, *key) for key in [(0, 4), (1, 4), (0, 4, 1)])
    assert abs(np.corrcoef(first, range(1000))[0, 1]) < 0.3
    assert first.tolist() != second.tolist()
    assert first.tolist() != other.tolist()
    assert len({targets(windows, epoch, 100)[0] % 10 for epoch in range(8)}) > 3
    part = windows.training_batch(0, 7, 4, range(1, 3))
    assert (part.tokens == windows.training_batch(0, 7, 4, range(4)).tokens[1:3]).all()


def test_an_epoch_s_blank_rows_are_spread_over_its_steps():
    batches = epoch_of(whole(counting(131), 10), 0, 12)
    assert [batch.target_count for batch in batches] == [60, 70]


def test_with_no_start_token_about_half_the_documents_follow_the_end_token():
    tokens = np.tile([1, 2, 3, 9], 200)
    windows = whole(Corpus("", tokens, np.arange(0, 800, 4), "", opener=9), 799)
    found = [(*x, *y) for x, y in documents_of(epoch_of(windows, 0, 1)[0])]
    assert 70 < sum(each[:4] == (9, 1, 2, 3) and each[len(each) // 2] == 1 for each in found) < 130
    assert 70 < sum(each[:3] == (1, 2, 3) for each in found) < 130
    for scored in (
        windows.take([0]),
        epoch_of(whole(replace(windows.corpus, opener=None), 799), 0, 1)[0],
    ):
        assert 1 not in scored.labels


@given(st.lists(st.integers(1, 20), max_size=60))
def test_packing_keeps_every_item_once_and_wastes_no_row(sizes):
    sizes = np.array(sizes, np.int64)
    order, edges = pack(sizes, 20)
    assert sorted(order) == list(range(len(sizes)))
    rows = [sizes[row] for row in np.split(order, edges[1:-1]) if len(row)]
    for number, row in enumerate(rows):
        assert row.sum() <= 20
        assert all(row.sum() + later.min() > 20 for later in rows[number + 1 :])


def test_evaluation_rows_are_spread_over_the_text():
    windows = whole(counting(101), 10)
    assert windows.take(spread(len(windows), 5)).tokens[:, 0].tolist() == [0, 20, 40, 60, 80]


def test_too_short_a_text_is_refused():
    with pytest.raises(
        ValueError, match=r"text\.txt is too short: it has 9 tokens, and `seq_len` 4"
    ):
        split(counting(9), 4, 0.1)
    with pytest.raises(ValueError, match="no token to predict"):
        whole(counting(2, starts=(0, 1)), 4)
