import math
import re
import statistics
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

import ruda_np as rn
from examples.mpi import grpo
from ruda_np import distributed as dist
from ruda_np import models
from tests.support.configs import HYBRID
from tests.support.mpi import mpirun, run_on_ranks


def rewards_in(output):
    return [float(reward) for reward in re.findall(r"reward (\S+)", output)]


def test_the_reward_rises_and_the_model_reverses_digits(capsys):
    model = grpo.main()
    rewards = rewards_in(capsys.readouterr().out)
    assert rewards[0] < 0.05
    assert rewards[-1] > 0.5  # random digits get 0.28
    numbers = [f"{number:02}" for number in range(100)]
    made = models.generate_batch(model, [model.tokenizer.encode(f"{n}=") for n in numbers], 2)
    replies = map(model.tokenizer.decode, made.ids)
    assert sum(reply == n[::-1] for reply, n in zip(replies, numbers, strict=True)) > 30


def test_the_script_learns_under_mpirun():
    first, last = rewards_in(mpirun(2, grpo.__file__, 10).stdout)
    assert first < 0.05 < 0.1 < last


@pytest.mark.parametrize("questions", [2, 4])
def test_three_ranks_reach_the_weights_of_one_process(tmp_path, monkeypatch, questions):
    expected = trained_briefly(questions, monkeypatch.setattr)
    run_on_ranks(3, save_trained, questions, tmp_path / "weights.npz")
    found = np.load(tmp_path / "weights.npz")
    for name, weight in expected.items():
        np.testing.assert_allclose(found[name], weight, atol=1e-8)


def trained_briefly(questions, assign):
    """In float64, where rounding changes no sample."""
    new_model = grpo.new_model
    assign(grpo, "new_model", lambda: new_model().to(dtype="float64"))
    assign(grpo, "QUESTIONS", questions)
    return dist.full_state_dict(grpo.main(4))


def save_trained(questions, path):
    weights = trained_briefly(questions, setattr)
    if dist.world().rank == 0:
        np.savez(path, **weights)


def test_the_gradient_is_that_of_the_paper_s_objective(monkeypatch):
    """Judged by finite differences of the formula, taken token by token from whole logits."""
    monkeypatch.setattr(grpo, "GROUP", 4)
    monkeypatch.setattr(grpo, "NEW_TOKENS", 4)
    monkeypatch.setattr(grpo, "reward", lambda reply, _: sum(map(ord, reply)) % 7)
    rng, policies = np.random.default_rng(0), []
    for _ in range(3):
        rn.manual_seed(0)
        # A third of the tokens end a reply, so that replies differ in length.
        config = replace(HYBRID, eos_token_id=tuple(range(170, 257)))
        policies.append(models.Decoder(config, dtype="float64"))
        for weight in policies[-1].parameters():
            weight.data += 0.04 * rng.normal(size=weight.shape)
    model, sampler, initial = policies
    problems = [("12=", "21"), ("12345=", "54321")]
    prompts = [list(question.encode()) for question, _ in problems for _ in range(4)]
    made = models.generate_batch(sampler, prompts, 4, temperature=1.0, seed=range(8))
    scores = [grpo.reward(model.tokenizer.decode(ids), None) for ids in made.ids]
    stops = [[] if stop is None else [stop] for stop in made.stopped_by]
    clipped = set()

    def probability(policy, context, token):
        return math.exp(log_softmax(policy(np.array([context])).numpy()[0, -1])[token])

    def objective():
        total = 0
        for row, prompt in enumerate(prompts):
            reply, group = made.ids[row] + stops[row], scores[row // 4 * 4 :][:4]
            advantage = (scores[row] - statistics.mean(group)) / (statistics.pstdev(group) + 1e-4)
            for t, token in enumerate(reply):
                new, old, reference = (probability(p, prompt + reply[:t], token) for p in policies)
                free, bounded = new / old * advantage, min(max(new / old, 0.8), 1.2) * advantage
                clipped.add((advantage > 0, bounded < free))
                kl = reference / new - math.log(reference / new) - 1
                total += (min(free, bounded) - 0.04 * kl) / len(reply)
        return total / len(prompts)

    ids, labels, rewards = grpo.roll_out(sampler, problems, range(8))
    old, reference = (grpo.log_probabilities(each, ids, labels) for each in (sampler, initial))
    with rn.Tape() as tape:
        new = grpo.log_probabilities(model, ids, labels)
        loss = grpo.grpo_loss(new, old, reference, labels, rewards).mean()
    tape.backward(loss)
    assert loss.item() == pytest.approx(-objective(), 1e-9)
    assert len(clipped) == 4
    assert len(set(map(len, made.ids))) > 2

    directions = [(weight, rng.normal(size=weight.shape)) for weight in model.parameters()]
    ends = []
    for distance in (1e-6, -2e-6):
        for weight, direction in directions:
            weight.data += distance * direction
        ends.append(-objective())
    slope = sum((weight.grad * direction).sum() for weight, direction in directions)
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, 1e-6)
