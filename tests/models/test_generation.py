from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ruda_np as rn
from ruda_np import models, nn, ops
from ruda_np.models import generation
from ruda_np.models.sampling import Sampler
from tests.models.support import DECODERS, IDS, tiny
from tests.support.compare import assert_close

PROMPT = [5, 200, 31]
PROMPTS = [PROMPT, IDS[0], [9], IDS[1, :3]]
LOGITS = np.log([0.1, 0.4, 0.05, 0.3, 0.15])


def generated(model, count=8, **options):
    return list(models.generate(model, PROMPT, count, **options))


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt2"])
def test_greedy_takes_the_full_pass_s_likeliest_token_with_dropout_off(kind):
    model, ids = tiny(kind, residual_dropout=0.5, tie_word_embeddings=False), list(PROMPT)
    for _ in range(8):
        ids.append(int(model([ids]).numpy()[0, -1].argmax()))
    assert generated(model.train()) == ids[3:]
    assert all(module.training for module in model.modules())


def assert_follows_the_full_pass(model, prompts, count=5, tolerance=1e-12):
    """Greedy ids, alone and in a batch, and their log-probabilities."""
    found = models.generate_batch(model, prompts, count, stop_ids=())
    for prompt, ids, scores in zip(prompts, found.ids, found.log_probabilities, strict=True):
        logits = model([[*prompt, *ids[:-1]]]).numpy()[0, -count:].astype(float)
        expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        assert_close(scores, expected[np.arange(count), ids], tolerance)
        assert ids == logits.argmax(1).tolist()
        assert ids == list(models.generate(model, prompt, count, stop_ids=()))


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("adapted", [False, True])
def test_a_batch_follows_the_full_pass(kind, adapted):
    model, rng = tiny(kind), np.random.default_rng(0)
    if adapted:
        nn.attach_lora(model, ["k_proj", "up_proj"], 2, 2.0)
    for parameter in model.parameters():
        parameter.data += rng.normal(0, 0.1, parameter.shape)
    assert_follows_the_full_pass(model, PROMPTS)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-6)])
def test_a_batch_in_narrower_dtypes(dtype, tolerance):
    model, prompts = tiny(dtype=dtype), [*PROMPTS, np.tile(IDS[1], 7)]
    found = models.generate_batch(model, prompts, 3, stop_ids=())
    for prompt, ids, scores in zip(prompts, found.ids, found.log_probabilities, strict=True):
        alone = models.generate_batch(model, [prompt], 3, stop_ids=())
        assert [ids] == alone.ids
        assert_close([scores], alone.log_probabilities, tolerance)


class Level(nn.Module):
    def forward(self, x):
        return rn.tensor([[[3.0]]], dtype=x.dtype)


@pytest.mark.parametrize("how", ["instance", "class", "wrapper"])
@pytest.mark.parametrize(
    "path",
    ["model", "model.norm", "lm_head", "model.layers.0"]
    + [f"model.layers.0.{name}" for name in ("input_layernorm", "mlp", "mlp.up_proj", "self_attn")],
)
def test_generation_runs_a_changed_forward(monkeypatch, how, path):
    model = tiny("llama")
    plain = models.generate_batch(model, PROMPTS, 5, stop_ids=()).log_probabilities
    layer = model.get_submodule(path)
    owner = type(layer) if how == "class" else layer
    forward = owner.forward

    def change(call, *args, **options):
        return ops.tanh(call(*args, **options))

    if how == "wrapper":
        layer.wrap_calls(change)
    else:
        monkeypatch.setattr(owner, "forward", lambda *a, **options: change(forward, *a, **options))
    assert_follows_the_full_pass(model, PROMPTS)
    assert models.generate_batch(model, PROMPTS, 5, stop_ids=()).log_probabilities != plain


def test_a_replaced_layer_s_result_may_broadcast():
    model = tiny("llama")
    model.blocks[0].mlp = Level()
    assert_follows_the_full_pass(model, PROMPTS)


def watched(model):
    """The shape of the ids in each call."""
    shapes = []
    model.wrap_calls(lambda call, ids, **options: shapes.append(ids.shape) or call(ids, **options))
    return shapes


@pytest.mark.parametrize("options", [{}, {"top_k": 9}, {"top_p": 0.8}])
def test_sampled_rows_equal_generate_with_their_seeds(options):
    model, options = tiny(residual_dropout=0.5).train(), {"temperature": 0.9, **options}
    for seed, seeds in [(7, [7] * 4), ([3, 1, 4, 9], [3, 1, 4, 9])]:
        found = models.generate_batch(model, PROMPTS, 5, seed=seed, **options).ids
        alone = zip(PROMPTS, seeds, strict=True)
        assert found == [[*models.generate(model, ids, 5, seed=n, **options)] for ids, n in alone]
    assert all(module.training for module in model.modules())


def test_log_probabilities_are_the_model_s_own_however_tokens_are_chosen():
    model = tiny()
    found = models.generate_batch(model, [PROMPT], 6, temperature=2.0, top_k=5, seed=0)
    ids = [PROMPT + found.ids[0]]
    assert_close(found.log_probabilities, -model(ids, labels=ids).values[:, 2:], 1e-12)


def test_a_repeated_prompt_is_read_once_and_finished_rows_leave():
    model, options = tiny(), {"temperature": 1.0, "seed": range(4)}
    free = models.generate_batch(model, [PROMPT] * 4, 4, stop_ids=(), **options).ids
    assert len({*map(tuple, free)}) == 4
    stops, shapes = [free[1][0], free[2][2]], watched(model)
    found = models.generate_batch(model, [PROMPT] * 4, 4, stop_ids=stops, **options)
    assert found.ids == [free[0], [], free[2][:2], free[3]]
    assert found.stopped_by == [None, *stops, None]
    assert shapes == [(1, 3), (3, 1), (3, 1), (2, 1)]


def test_a_long_prompt_does_not_pad_many_short_ones(monkeypatch):
    model, prompts = tiny(), [*PROMPTS, IDS[1], IDS[1], np.tile(IDS[0], 40)]
    monkeypatch.setattr(generation, "_MAX_PROMPT_TOKENS", 12)
    assert_follows_the_full_pass(model, prompts, 2, 1e-11)
    shapes = watched(model)
    models.generate_batch(model, prompts, 2, stop_ids=())
    assert shapes == [(1, 440), (1, 1), (1, 11), (1, 11), (1, 7), (6, 1)]


def test_no_prompts_and_no_tokens():
    assert models.generate_batch(tiny(), []) == ([], [], [])
    assert models.generate_batch(tiny(), IDS, 0) == ([[], []], [[], []], [None, None])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("abc", {}, "prompts is a str"),
        (["abc"], {}, r"prompts\[0\] is a str, expected ids"),
        (PROMPT, {}, r"prompts\[0\] has shape \[\], expected one sequence"),
        ([PROMPT, []], {}, r"prompts\[1\] has shape \[0\]"),
        ([PROMPT, [257]], {}, r"prompts\[1\] holds 257"),
        (PROMPTS, {"max_new_tokens": 7}, r"11 tokens of prompts\[1\] and 7 new ones exceed"),
        (PROMPTS, {"seed": [1, 2]}, "seed has 2 items, expected .* each of the 4 prompts"),
        (PROMPTS, {"seed": [1, 2, 3, -1]}, "a seed is -1"),
        (PROMPTS, {"top_k": 0}, "generate_batch: top_k is 0"),
    ],
)
def test_bad_batches(prompts, options, message):
    with pytest.raises(ValueError, match=message):
        models.generate_batch(tiny("gpt2"), prompts, **{"max_new_tokens": 2, **options})


def test_wrapped_calls_see_every_step():
    model, calls = tiny("llama"), []
    model.blocks[0].mlp.up_proj.wrap_calls(lambda call, x: calls.append(x.shape[1]) or call(x))
    generated(model, 3, stop_ids=())
    assert calls == [3, 1, 1]


def test_seeds_repeat_and_differ():
    model = tiny()
    first, again, other = (generated(model, temperature=1.0, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert generated(model, temperature=1.0) != generated(model, temperature=1.0)


def test_it_stops_before_an_end_token(tmp_path):
    tokens = generated(tiny(), temperature=1.0, seed=0)
    end, options = tokens[3], {"temperature": 1.0, "seed": 0}
    assert generated(tiny(), stop_ids=[end], **options) == tokens[:3]
    assert generated(tiny(eos_token_id=(0, end)), **options) == tokens[:3]
    models.save(tiny(), tmp_path)
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [{end}]}}')
    assert generated(models.load(tmp_path, dtype="float64"), **options) == tokens[:3]


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(1.0, None, None), [0.1, 0.4, 0.05, 0.3, 0.15]),
        (Sampler(0.5, None, None), [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        (Sampler(1.0, 2, None), [0, 0.4, 0, 0.3, 0]),
        (Sampler(1.0, None, 0.71), [0, 0.4, 0, 0.3, 0.15]),
        (Sampler(1.0, None, 1e-9), [0, 1, 0, 0, 0]),
        # Of the three likeliest, two already hold 0.82 of the mass.
        (Sampler(1.0, 3, 0.8), [0, 0.4, 0, 0.3, 0]),
        (Sampler(1e-320, 99, 1.0), [0, 1, 0, 0, 0]),
    ],
)
def test_sampling_frequencies(sampler, expected):
    rng, expected = np.random.default_rng(0), np.array(expected) / sum(expected)
    counts = np.bincount([sampler.choose(LOGITS, rng) for _ in range(2000)], minlength=5)
    assert (np.abs(counts - 2000 * expected) <= 4 * np.sqrt(2000 * expected * (1 - expected))).all()


def test_logits_that_are_not_finite_are_reported():
    model = tiny()
    model.model.norm.weight.data[0] = np.nan
    with pytest.raises(FloatingPointError, match="the logits hold nan"):
        generated(model)
    with pytest.raises(FloatingPointError, match="generate_batch: the logits hold nan"):
        models.generate_batch(model, PROMPTS)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "at least one token"),
        ([[1], [2]], {}, r"shape \[2, 1\], expected one sequence"),
        ([257], {}, "the prompt holds 257, expected 0 to 256"),
        (PROMPT, {"max_new_tokens": 15}, "exceed the model's 16 positions"),
        (PROMPT, {"temperature": -1}, "temperature is -1"),
        (PROMPT, {"top_k": 0}, "top_k is 0"),
        (PROMPT, {"top_p": 1.5}, "top_p is 1.5"),
    ],
)
def test_bad_input_is_refused_before_the_first_token(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        models.generate(tiny("gpt2"), prompt, **{"max_new_tokens": 2, **options})


def test_every_position_can_be_used():
    assert len(generated(tiny("gpt2"), 14, stop_ids=())) == 14


def test_text_is_the_decoded_ids_and_an_empty_prompt_starts_a_document():
    model, options = tiny(), {"temperature": 1.0, "seed": 0}
    expected = model.tokenizer.decode(models.generate(model, [256], 30, **options))
    assert "".join(models.generate_text(model, "", 30, **options)) == expected


@given(st.text())
def test_bytes_round_trip_and_stream_in_whole_characters(text):
    tokenizer = models.ByteTokenizer()
    ids = tokenizer.encode(text)
    assert ids.tolist() == list(text.encode())
    assert "".join(tokenizer.stream(ids, after=tokenizer.encode("é"))) == text


@given(st.lists(st.integers(0, 256)))
def test_streaming_any_ids_gives_their_decoding(ids):
    tokenizer = models.ByteTokenizer()
    assert "".join(tokenizer.stream(ids)) == tokenizer.decode(ids)


def test_a_stream_yields_each_character_as_it_ends():
    assert list(models.ByteTokenizer().stream("a🙂é".encode())) == ["a", "🙂", "é"]


def test_a_spelled_special_token_stays_text_unless_asked():
    tokenizer, text = models.ByteTokenizer(), "ÿ<|endoftext|>"
    assert tokenizer.encode(text).tolist() == list(text.encode())
    assert tokenizer.encode(text, special_tokens=True).tolist() == [0xC3, 0xBF, 256]
    with pytest.raises(ValueError, match="at position 1, which is no character"):
        tokenizer.encode("a\udcff")
    with pytest.raises(ValueError, match="texts is a str, expected a list"):
        tokenizer.encode_batch("abc")


def test_a_draw_from_a_large_vocabulary_inverts_the_running_sum():
    logits = np.random.default_rng(0).normal(size=2000)
    logits[500:1100] = logits[-3:] = -np.inf
    mass = np.cumsum(np.exp(logits))
    for fraction in (0.0, *np.random.default_rng(1).random(200), 1 - 2**-53):
        token = Sampler(1.0, None, None).choose(
            logits, SimpleNamespace(random=lambda f=fraction: f)
        )
        assert token == np.searchsorted(mass, fraction * mass[-1], side="right")
