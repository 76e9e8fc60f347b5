"""Rows divided over a context group: attention, stretches and whole models against one process."""

import functools

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, models, nn, ops, optim, training
from ruda_np.data.batches import TextBatch
from ruda_np.data.examples import PairBatch
from tests.distributed.harness import (
    EXACT,
    Checks,
    assert_same_gradients,
    backward,
    normal,
    total,
    with_adapters,
)
from tests.models import mixers
from tests.models.support import tiny
from tests.support.compare import assert_close

CHECKS = Checks()
IDS = np.random.default_rng(0).integers(257, size=(2, 11))
DOCUMENTS = [0, 1, 9, 14, 22]


@functools.cache
def context_mesh(comm):
    return dist.Mesh(comm, context=comm.size)


def output_and_gradients(function, arrays, cotangent):
    inputs = [rn.Parameter(x) for x in arrays]
    with rn.random_step(5, rows=range(3, 3 + len(cotangent))), rn.Tape() as tape:
        y = function(*inputs)
        loss = total(y * cotangent)
    tape.backward(loss)
    return [y.numpy(), *(x.grad for x in inputs)]


def assert_attention_agrees(comm, batch, heads, key_heads, edges, key_mask=None, **options):
    shapes = [(heads, 4), (key_heads, 4), (key_heads, 3), (heads, 3)]
    *inputs, grad = (normal(batch, h, edges[-1], d, seed=i) for i, (h, d) in enumerate(shapes))
    own = slice(*edges[comm.rank : comm.rank + 2])
    whole = functools.partial(ops.flash_attention, key_mask=key_mask, **options)
    mask = None if key_mask is None else key_mask[:, own]
    split = functools.partial(ops.flash_attention, key_mask=mask, context=comm, **options)
    expected = output_and_gradients(whole, inputs, grad)
    found = output_and_gradients(split, [x[:, :, own] for x in inputs], grad[:, :, own])
    for part, all_tokens in zip(found, expected, strict=True):
        np.testing.assert_allclose(part, all_tokens[:, :, own], 0, 1e-12, strict=True)


@CHECKS.add
def attention_over_any_stretches(comm):
    length = 150
    even = dist.Stretch(comm, length).edges
    lopsided = (0, *[1] * (comm.size - 1), length)
    mask = normal(2, length) > -0.5
    for (heads, key_heads), edges in [((4, 2), even), ((3, 1), even), ((6, 3), lopsided)]:
        check = functools.partial(assert_attention_agrees, comm, 2, heads, key_heads, edges)
        check(causal=True, dropout=0.3, head_offset=2)
        check(causal=True, window=5)
        check(causal=False, window=60, key_mask=mask)
        check(causal=True, cu_seqlens=[0, 3, 3, 120, length], dropout=0.3)
        check(causal=False, cu_seqlens=[*range(0, length, 7), length])
    assert_attention_agrees(comm, 1, 4, 4, dist.Stretch(comm, 1).edges, causal=True)


@CHECKS.add
def short_documents_stay_where_they_are(comm):
    stretch = dist.Stretch(comm, 100 * comm.size)
    q = normal(1, 4, 100, 8)
    comm.traffic.clear()
    ops.flash_attention(q, q, q, causal=True, window=3, context=stretch)
    assert comm.traffic.bytes["all_to_all"] <= 4.1 * q.nbytes


@CHECKS.add
def a_join_sums_the_gradients_of_all_who_read_it(comm):
    stretch, whole = dist.Stretch(comm, comm.size + 1), normal(2, comm.size + 1)
    part, unread = rn.Parameter(stretch.cut(whole)), rn.Parameter(stretch.cut(whole))
    with rn.Tape() as tape:
        joined, _ = stretch.join(part), stretch.join(unread)
        # The last rank's loss does not use it.
        loss = total(joined * whole) if comm.rank < comm.size - 1 else total(part * 0)
    tape.backward(loss)
    np.testing.assert_array_equal(joined.numpy(), whole)
    np.testing.assert_allclose(part.grad, (comm.size - 1) * stretch.cut(whole), 1e-14)
    assert unread.grad is None
    with pytest.raises(ValueError, match=f"axis 0 has 1 tokens, expected {comm.size + 1}"):
        stretch.cut(np.zeros((1, 5)), 0)


def assert_model_agrees(comm, build, loss, recompute=False):
    """`loss(model)` gives LossTerms, or a number that is the same on all context ranks."""

    def mean(model, ranks):
        with rn.random_step(2, rows=range(1, 3)):
            terms = loss(model)
        terms = terms if isinstance(terms, losses.LossTerms) else losses.LossTerms(terms)
        return terms.global_mean(ranks)

    dense, mesh = build(), context_mesh(comm)
    expected = backward(lambda: mean(dense, dist.Communicator()))
    model = models.parallelize(build(), mesh)
    model.recompute = recompute
    assert backward(lambda: mean(model, mesh.loss)) == pytest.approx(expected, rel=EXACT)
    assert_same_gradients(model, dense)


@CHECKS.add
def every_mixer_on_stretches(comm):
    rates = {"embedding_dropout": 0.1, "attention_dropout": 0.2, "residual_dropout": 0.1}
    with mixers.registered():
        for name in mixers.NAMES:
            agrees = functools.partial(
                assert_model_agrees, comm, functools.partial(mixers.model_of, name, **rates)
            )
            agrees(lambda model: model(IDS[:1], labels=IDS[:1]))
            agrees(lambda model: model(IDS, labels=IDS, cu_seqlens=DOCUMENTS), recompute=True)


@CHECKS.add
def every_result_of_a_decoder_is_whole(comm):
    def of_own_features(model):
        share, (hidden, head) = model.token_share(IDS), model(IDS, features=True, joined=False)
        assert hidden.size < IDS.size * model.config.hidden_size or not share.stretch
        return share.join(losses.linear_cross_entropy(hidden, head, share.cut(IDS), shift=False))

    for loss in [
        lambda model: losses.CrossEntropyLoss().forward_terms(
            model(IDS).reshape(22, -1), IDS.reshape(-1)
        ),
        lambda model: model(IDS, last_only=True) ** 2,
        lambda model: model(IDS, labels=IDS).values.sum(axis=1) ** 2,
        lambda model: model(IDS, labels=IDS).reweighted(np.arange(20.0).reshape(2, 10)),
        lambda model: losses.linear_cross_entropy(*model(IDS, features=True), IDS),
        lambda model: model(IDS[:1, :2], labels=IDS[:1, :2]),
        of_own_features,
    ]:
        assert_model_agrees(comm, tiny, loss)
    for kind in ("gpt2", "qwen3_next"):
        assert_model_agrees(comm, functools.partial(tiny, kind), lambda m: m(IDS, labels=IDS))

    def adapted():
        return with_adapters(tiny().train(), ["q_proj", "down_proj"])

    assert_model_agrees(comm, adapted, lambda model: model(IDS, labels=IDS))
    model = models.parallelize(tiny(), context_mesh(comm))
    found, expected = (models.generate_batch(m, [[5], [7, 9]], 3) for m in (model, tiny()))
    assert found.ids == expected.ids
    assert_close(found.log_probabilities, expected.log_probabilities, EXACT)


@CHECKS.add
def a_users_code_along_the_tokens_gets_them_all(comm):
    class Summing(nn.Attention):
        def forward(self, x, sequence=None, cache=None):
            return super().forward(np.cumsum(x, axis=1), sequence, cache)

    class Block(nn.Module):
        def __init__(self, inner):
            self.inner = inner

        def forward(self, x, cu_seqlens, cache):
            return self.inner(ops.dropout(np.cumsum(x, axis=1), 0.2), cu_seqlens, cache)

    class Convolution(nn.ShortConv):
        def forward(self, x, **options):
            return super().forward(np.cumsum(x, axis=1), **options)

    def build():
        model = mixers.model_of("mamba2", layers=3)
        model.blocks[0].mixer = Summing(32, 2, dtype="float64")
        model.blocks[2].mixer.conv1d.__class__ = Convolution
        model.blocks[1] = Block(model.blocks[1])
        return model

    assert_model_agrees(comm, build, lambda model: model(IDS, labels=IDS), recompute=True)


@CHECKS.add
def distillation_from_a_teacher_that_is_divided_or_whole(comm):
    batch = TextBatch(IDS, np.where(IDS % 3, IDS, -100), np.array(DOCUMENTS))
    teachers = [tiny("llama").requires_grad_(False) for _ in range(2)]
    models.parallelize(teachers[1], context_mesh(comm))
    for teacher in teachers:

        def loss(model, teacher=teacher):
            own = teacher if model.lm_head.weight.placement else teachers[0]
            return training.distillation_loss(own, cross_entropy=0.3)(model, batch)[0]

        assert_model_agrees(comm, tiny, loss)


@CHECKS.add
def preferences_whose_answers_span_ranks(comm):
    signs = np.zeros((2, IDS.size), np.int8)
    signs[0, 2:9], signs[0, 10:14], signs[1, 15:18], signs[1, 19:] = 1, -1, 1, -1
    text = TextBatch(IDS.reshape(1, -1), IDS[::-1].reshape(1, -1), np.array([0, 9, 14, 18, 22]))

    def adapted():
        return with_adapters(tiny().train(), ["q_proj", "down_proj"])

    loss = training.preference_loss(beta=0.5)
    assert_model_agrees(comm, adapted, lambda model: loss(model, PairBatch(text, signs))[0])


@CHECKS.add
def a_mean_over_part_of_the_ranks_is_refused(comm):
    if comm.size > 1:
        model = models.parallelize(tiny("qwen3_next"), mesh := context_mesh(comm))
        with rn.Tape() as tape:
            terms, extras = model(IDS, labels=IDS, auxiliary=True)
            with pytest.raises(ValueError, match=r"balance_loss: .*use mesh.loss"):
                nn.balance_loss(extras["routing"], comm=mesh.data)
            with pytest.raises(ValueError, match=r"context=\d.*pass mesh.loss"):
                terms.global_mean(mesh.data)
            loss = terms.global_mean(mesh.loss)
        tape.backward(loss)


@CHECKS.add
def rows_that_differ_within_a_context_group_are_refused(comm):
    if comm.size == 1:
        return
    model, odd = models.parallelize(tiny(), context_mesh(comm)), comm.rank == 1
    for name, change in [
        ("ids", {"ids": IDS[::-1]}),
        ("ids", {"ids": IDS[:1, :1]}),
        ("ids", {"ids": IDS.reshape(11, 2)}),
        ("labels", {"labels": IDS}),
        ("cu_seqlens", {"cu_seqlens": DOCUMENTS}),
    ]:
        with pytest.raises(ValueError, match=f"{name} differ between .* by mesh.batch"):
            model(**{"ids": IDS} | (change if odd else {}))
    assert_close(model(IDS.astype("uint16") if odd else IDS.tolist()), tiny()(IDS), EXACT)

    rows = np.random.default_rng(0).integers(257, size=(comm.size, 11))
    with pytest.raises(ValueError, match="give the model's `mesh` to a Trainer and to evaluate"):
        training.evaluate(model, lambda model, ids: model(ids, labels=ids), rows)


@CHECKS.add
def accumulated_terms_count_once_for_each_context_rank(comm):
    mesh, dense = context_mesh(comm), tiny()
    model, weight = models.parallelize(tiny(), mesh), losses.count_targets(IDS) * comm.size
    for ids in (IDS[:1], IDS[1:]):
        backward(lambda x=ids: model(x, labels=x).global_mean(mesh.loss, total_weight=weight))
    backward(lambda: dense(IDS, labels=IDS).mean())
    assert_same_gradients(model, dense)
    share = model.token_share(IDS)
    np.testing.assert_array_equal(share.cut(IDS.tolist()), share.cut(IDS))


@CHECKS.add
def a_trainer_divides_the_tokens_of_a_model_that_the_script_has_split(comm):
    if comm.size == 4:
        mesh, model, dense = dist.Mesh(comm, context=2, tensor=2), tiny(), tiny()
        dist.tensor_parallel(model, mesh.tensor)
        for each, ranks in [(model, mesh), (dense, dist.Mesh(dist.Communicator()))]:
            training.Trainer(
                each,
                lambda model, ids: model(ids, labels=ids),
                IDS,
                lambda model: optim.SGD(model.parameters(), 0.1),
                steps=1,
                batch_size=2,
                mesh=ranks,
                progress=False,
            ).run()
        assert len(model.token_share(IDS).stretch) == IDS.size // 2
        assert_close(model(IDS), dense(IDS), EXACT)
