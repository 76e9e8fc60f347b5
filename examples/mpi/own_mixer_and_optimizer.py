"""A token mixer and an optimizer of your own, trained on any number of ranks.

mpirun --bind-to none -n 2 python examples/mpi/own_mixer_and_optimizer.py [FOLDER] [STEPS]

Run it again, on other ranks or with more steps, and it goes on from its checkpoint.
"""

import sys

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import models, nn, ops, optim, training


@nn.register_mixer("gated_conv")
class GatedConv(nn.Mixer):
    """A causal convolution between two gates. Packing and generation need nothing more."""

    def __init__(self, hidden_size):
        self.in_proj = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.conv = nn.ShortConv(hidden_size, 4)
        self.out_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x, sequence, cache):
        before, value, after = ops.split(self.in_proj(x), x.shape[-1], dim=-1)
        mixed, _state = self.conv(ops.sigmoid(before) * value)
        return self.out_proj(after * mixed)


class Lion(optim.UpdateRule):
    """Steps by the sign of the momentum (Chen et al., arXiv 2302.06675)."""

    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.1
    buffers = ("momentum",)

    def update(self, weight, grad, state, step):
        (beta1, beta2), momentum = self.betas, state["momentum"]
        direction = step.xp.sign(beta1 * momentum + (1 - beta1) * grad)
        weight = weight - step.lr * (direction + self.weight_decay * weight)
        return weight, {"momentum": beta2 * momentum + (1 - beta2) * grad}


def main(out="runs/own", steps=200):
    rn.manual_seed(0)
    config = models.DecoderConfig(
        hidden_size=64, intermediate_size=128, layer_types=("gated_conv", "full_attention")
    )
    model = models.Decoder(config)
    data, held_out = training.load_text(None, model.tokenizer, seq_len=64)  # Python's own manual

    training.Trainer(
        model,
        training.next_token_loss,
        data,
        lambda model: optim.RuleOptimizer(optim.decay_groups(model), Lion(), lr=3e-3),
        steps=int(steps),
        batch_size=8,
        schedule=lambda step: 3e-3 / (1 + step / 50),
        eval_data=held_out,
        eval_rows=16,
        out=out,
        resume=True,
    ).run()

    if dist.world().rank == 0:
        print("A class", *models.generate_text(models.load(out), "A class", 40), sep="")


if __name__ == "__main__":
    main(*sys.argv[1:])
