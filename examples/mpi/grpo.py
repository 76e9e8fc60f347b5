"""GRPO (Shao et al., arXiv 2402.03300): a model learns to reverse digits from rewards alone.

Each rank samples a group of replies to each of its questions. Those that beat their group's mean
are made likelier, so no value model is needed.

mpirun --bind-to none -n 2 python examples/mpi/grpo.py [STEPS]

For a pretrained model, let `new_model` return `models.load(name)`, write your own `draw_problem`
and `reward`, raise NEW_TOKENS, and lower LR to about 1e-6. While it samples, each rank holds the
whole model.
"""

import sys

import numpy as np

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, models, ops, optim

QUESTIONS, GROUP, NEW_TOKENS = 16, 16, 2
LR, UPDATES, CLIP, KL_WEIGHT = 5e-3, 2, 0.2, 0.04
IGNORED = -100


def new_model():
    rn.manual_seed(0)
    config = models.DecoderConfig(
        hidden_size=64, intermediate_size=64, head_dim=16, layer_types=("full_attention",)
    )
    return models.Decoder(config)


def draw_problem(rng):
    digits = f"{rng.integers(100):02}"
    return f"{digits}=", digits[::-1]


def reward(reply, answer):
    """From 0 to 1. A new model seldom finds the answer, so a wrong digit earns a little too."""
    marks = (1 if a == b else 0.2 * a.isdigit() for a, b in zip(reply, answer, strict=False))
    return sum(marks) / len(answer)


def roll_out(model, problems, seeds):
    """GROUP replies to each problem: ids and labels [rows, T], and rewards [problems, GROUP]."""
    tokenizer, problems = model.tokenizer, [each for each in problems for _ in range(GROUP)]
    prompts = [tokenizer.encode(question, framed=True).tolist() for question, _ in problems]
    with dist.gathered(model):  # so that each rank can sample for its own prompts
        made = models.generate_batch(model, prompts, NEW_TOKENS, temperature=1.0, seed=seeds)

    ids = np.zeros((len(prompts), max(map(len, prompts), default=1) + NEW_TOKENS), int)
    labels, rewards = np.full_like(ids, IGNORED), np.zeros(len(prompts))
    for row, (prompt, (_, answer)) in enumerate(zip(prompts, problems, strict=True)):
        reply, stop = made.ids[row], made.stopped_by[row]
        rewards[row] = reward(tokenizer.decode(reply), answer)
        tokens = prompt + reply + ([] if stop is None else [stop])  # to stop is a choice too
        ids[row, : len(tokens)] = tokens
        labels[row, len(prompt) : len(tokens)] = tokens[len(prompt) :]
    return ids, labels, rewards.reshape(-1, GROUP)


def log_probabilities(model, ids, labels):
    """[rows, T − 1], and 0 outside the replies. The logits are never held whole."""
    return -model(ids, labels=labels).values


def grpo_loss(new, old, reference, labels, rewards):
    """The paper's objective, negated, from the log-probabilities of three policies."""
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    advantages = rn.tensor(advantages.reshape(-1, 1), dtype=new.dtype, device=new.device)
    ratio = ops.exp(new - old)
    gain = ops.minimum(ratio * advantages, ops.clamp(ratio, 1 - CLIP, 1 + CLIP) * advantages)
    kl = ops.exp(reference - new) - (reference - new) - 1
    # Each reply weighs 1, whatever its length.
    in_reply = labels[:, 1:] != IGNORED
    weights = in_reply / in_reply.sum(1, keepdims=True)
    return losses.LossTerms(KL_WEIGHT * kl - gain).reweighted(weights)


def main(steps=80):
    comm = dist.world()
    model = dist.fully_shard(new_model().eval(), comm)
    initial = dist.fully_shard(new_model().eval().requires_grad_(False), comm)
    optimizer = optim.AdamW(model.parameters(), lr=LR, clipping=optim.ClipByGlobalNorm(1.0))

    for step in range(1, steps + 1):
        # Problems and seeds follow from the step alone, and each rank takes its own rows of them.
        rng, own = np.random.default_rng(step), comm.rows(QUESTIONS)
        problems = [draw_problem(rng) for _ in range(QUESTIONS)]
        seeds = rng.integers(2**63, size=(QUESTIONS, GROUP))
        ids, labels, rewards = roll_out(model, [problems[n] for n in own], seeds[own].ravel())

        old, reference = (log_probabilities(each, ids, labels) for each in (model, initial))
        for _ in range(UPDATES):
            with rn.Tape() as tape:
                new = log_probabilities(model, ids, labels)
                loss = grpo_loss(new, old, reference, labels, rewards).global_mean(comm)
            tape.backward(loss)
            optimizer.step()
            optimizer.zero_grad()

        mean_reward = comm.exact_sum(rewards.flat) / (QUESTIONS * GROUP)
        if comm.rank == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step}: reward {mean_reward:.4f}")
    return model


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
