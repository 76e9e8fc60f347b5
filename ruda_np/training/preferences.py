"""Direct preference optimization: DPO (Rafailov et al., arXiv 2305.18290)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ruda_np import losses, models, nn, ops
from ruda_np.autograd import Tensor, data_of, no_grad
from ruda_np.backend import backend_of
from ruda_np.common.checks import kind_of, number
from ruda_np.data.examples import PairBatch
from ruda_np.models.parallelize import vocabulary_split
from ruda_np.training.objectives import own_features
from ruda_np.training.passes import Loss, eval_mode


def preference_loss(reference: models.Decoder | None = None, *, beta: float = 0.1) -> Loss:
    """−log σ(margin) for each pair of a `PairBatch`, with the metrics "accuracy" and "margin".

    An answer's reward is β·log(π(answer) / π_ref(answer)), and the margin is the chosen one's less
    the rejected one's. Without a `reference`, that is the model with its LoRA adapters turned off,
    so that no second copy is held. With tensor parallelism, `models.parallelize` the reference over
    the model's mesh.
    """
    beta = number(above=0)("preference_loss", "beta", beta)

    def loss(model: models.Decoder, batch: PairBatch) -> tuple[losses.LossTerms, dict[str, Any]]:
        if not isinstance(batch, PairBatch):
            raise ValueError(
                f"preference_loss: the batch is a {kind_of(batch)}, expected a PairBatch, as from "
                "load_text with pairs=True"
            )
        with no_grad(), eval_mode(reference) if reference else _without_adapters(model):
            before = _surprisals(reference or model, batch)
        gains = before - _surprisals(model, batch)
        backend = backend_of(data_of(gains))
        margins = beta * (gains * backend.asarray(batch.signs, gains.dtype)).sum(axis=1)
        is_real, values = batch.signs.any(axis=1), data_of(margins)
        wins = ((values > 0) + 0.5 * (values == 0)).astype(values.dtype)
        metrics = {"accuracy": wins, "margin": values}
        terms = losses.LossTerms(ops.softplus(-margins), valid=is_real)
        return terms, {name: losses.LossTerms(x, valid=is_real) for name, x in metrics.items()}

    return loss


def _surprisals(model: models.Decoder, batch: PairBatch) -> Tensor:
    """−log π of each target, and 0 elsewhere: [1, tokens]."""
    text, (layout, comm) = batch.text, vocabulary_split(model) or (None, None)
    share = model.token_share(text.tokens)
    features, labels = own_features(model, text, share), share.cut(text.labels)
    # Each pair's tokens get a gradient of their own, which the forward pass cannot know.
    terms: Any = losses.linear_cross_entropy(
        *features, labels, shift=False, one_pass=False, layout=layout, comm=comm
    )
    return share.join(terms.values)


@contextmanager
def _without_adapters(model: nn.Module) -> Iterator[None]:
    alphas = {layer: layer.alpha for layer in model.modules() if isinstance(layer, nn.LoRALinear)}
    if not alphas:
        raise ValueError(
            "preference_loss: the model has no LoRA adapters, so it needs a reference; pass "
            "training.load_frozen(name).model"
        )
    try:
        for layer in alphas:
            layer.alpha = 0.0
        with eval_mode(model):
            yield
    finally:
        for layer, alpha in alphas.items():
            layer.alpha = alpha
