"""Small problems whose answers can be worked out by hand, on any number of ranks."""

import io
import json
from dataclasses import replace

import numpy as np

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, models, nn, optim, training
from ruda_np.comm import placement_of
from tests.support.configs import HYBRID

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(7, 3)), _rng.normal(size=7)
WEIGHTS = np.array([0, 0, 3, 1, 0, 5, 2.0])
IDS = _rng.integers(257, size=(5, 6))
EXPERTS = replace(
    HYBRID,
    num_experts=4,
    moe_intermediate_size=5,
    shared_expert_intermediate_size=3,
    residual_dropout=0.2,
)


class InOrder(training.Dataset):
    """Every step gets the first rows of the columns, so that a formula can follow."""

    def __init__(self, *columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns[0])

    def take(self, indices):
        return tuple(column[list(indices)] for column in self.columns)

    def training_batch(self, seed, step, batch_size, rows):
        return self.take(rows)


def line(dtype="float64"):
    rn.manual_seed(0)
    return nn.Linear(3, 1, bias=False, dtype=dtype)


def adamw(model):
    return optim.AdamW(model.parameters(), lr=0.05)


def errors(model, batch):
    return (
        model(rn.tensor(batch[0], dtype=model.weight.dtype))[:, 0].to("float64") - batch[1]
    ) ** 2


FORMS = {
    "mean": (lambda model, batch: errors(model, batch).mean(), np.ones(7)),
    "rows": (errors, np.ones(7)),
    "terms": (
        lambda model, batch: losses.LossTerms(errors(model, batch)).reweighted(batch[2]),
        WEIGHTS,
    ),
}


def first_step(model, loss, data, **options):
    """The metrics of a step on all the rows, and the whole gradients that the optimizer got."""
    gradients = {}

    def spy(model):
        optimizer = adamw(model)

        def step(lr):
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    gradients[name] = placement_of(parameter).gather(parameter.grad)
            return True

        optimizer.step = step
        return optimizer

    options = {"steps": 1, "batch_size": len(data), "progress": False, **options}
    return training.Trainer(model, loss, data, spy, **options).run(), gradients


def check_the_mean(form, **options):
    loss, weights = FORMS[form]

    def measured(model, batch):
        visible = losses.LossTerms(batch[1], valid=batch[2] > 0)
        return loss(model, batch), {"y": batch[1].mean(), "up": batch[0] > 0, "seen": visible}

    residual, data = X @ line().weight.data[0] - Y, InOrder(X, Y, WEIGHTS)
    found, gradients = first_step(line(), measured, data, eval_data=data, **options)
    expected = {
        "loss": np.average(residual**2, weights=weights),
        "y": Y.mean(),
        "up": (X > 0).mean(),
        "seen": Y[WEIGHTS > 0].mean(),
    }
    for name, value in expected.items():
        np.testing.assert_allclose([found[name], found[f"eval_{name}"]], value, rtol=1e-12)
    slope = 2 * (weights * residual) @ X / weights.sum()
    np.testing.assert_allclose(gradients["weight"][0], slope, rtol=1e-12)


def experts_model():
    rn.manual_seed(0)
    return models.Decoder(EXPERTS, dtype="float64")


def experts_step(*, recompute=False, **options):
    model = experts_model()
    model.recompute = recompute
    labels = np.where(np.arange(6) <= np.arange(5)[:, None] + 1, IDS, -100)
    data, options = InOrder(IDS, labels), {"balance_weight": 0.7, **options}
    return first_step(model, lambda model, batch: model(batch[0], labels=batch[1]), data, **options)


def check_experts(**options):
    """Against this process alone, with one micro-batch."""
    expected, slopes = experts_step(mesh=dist.Mesh(dist.Communicator()))
    found, gradients = experts_step(**options)
    for name in ("loss", "balance_loss", "min_expert_load", "max_expert_load"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-10)
    for name, slope in slopes.items():
        assert np.abs(gradients[name] - slope).max() <= 1e-10 * np.abs(slope).max(), name


def check_two_tokens(**options):
    """One for each of two experts. Either token alone would have a loss of 1.964."""
    layer = nn.MoE(2, 3, num_experts=2, top_k=1, dtype="float64")
    layer.gate.weight.data = 4 * np.eye(2)
    found, _ = first_step(layer, lambda moe, x: moe(x[0]).mean(), InOrder(np.eye(2)), **options)
    np.testing.assert_allclose(found["balance_loss"], 1, rtol=1e-12)
    assert found["min_expert_load"] == found["max_expert_load"] == 1


def tokens_of(*texts):
    """As the byte tokenizer's documents."""
    return [token for text in texts for token in (*text.encode(), 256)]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()
