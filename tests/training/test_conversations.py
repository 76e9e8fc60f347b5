import itertools
import json

import numpy as np
import pytest

from ruda_np import models, training
from tests.support.templates import TEMPLATES, save_tokenizer
from tests.training.support import as_lines, write

END = "<|endoftext|>"


def turns(*texts, system=None):
    roles = itertools.cycle(("user", "assistant"))
    found = [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]
    return [{"role": "system", "content": system}, *found] if system else found


@pytest.fixture
def shown(tmp_path, read):
    """The text of some records, with « and » round the targets."""

    def shown(*records, template=None, **options):
        tokenizer = models.ByteTokenizer()
        if template:
            tokenizer = models.load_tokenizer(save_tokenizer(tmp_path / "tokenizer", template))
        write(tmp_path, {"a.jsonl": as_lines(records)})
        corpus = read("a.jsonl", tokenizer=tokenizer, **options)
        if corpus.ignored is None:
            return tokenizer.decode(corpus.tokens)
        edges = np.flatnonzero(np.diff(corpus.ignored)) + 1
        texts = map(tokenizer.decode, np.split(corpus.tokens, edges))
        return "".join(f"«{text}»" if n % 2 else text for n, text in enumerate(texts))

    return shown


SHARE_GPT = [{"from": "human", "value": "Add\n\n2, 3"}, {"from": "gpt", "value": "5"}]


@pytest.mark.parametrize(
    "line",
    [
        {"messages": turns("Add\n\n2, 3", "5"), "prompt": "Add"},
        {"messages": json.dumps(turns("Add\n\n2, 3", "5"))},
        {"messages": turns([{"type": "text", "text": "Add\n\n2, 3"}], "5"), "tools": None},
        {"conversations": SHARE_GPT},
        {"prompt": "Add\n\n2, 3", "completion": "5"},
        {"prompt": turns("Add\n\n2, 3"), "completion": turns("", "5")[1:]},
        {"instruction": "Add", "input": "2, 3", "output": 5, "text": "All of it in one"},
        {"instruction": "Add\n\n2, 3", "input": "", "output": "5"},
        {"instruction": "Add", "context": "2, 3", "response": "5"},
        {"question": "Add\n\n2, 3", "answer": "5"},
        {"prompt": "Add\n\n2, 3", "chosen": "5", "rejected": "6"},
        {"conversations": SHARE_GPT[:1], "chosen": SHARE_GPT[1], "rejected": "6"},
        {
            key: f"\n\nHuman: Add\n\n2, 3\n\nAssistant: {n}"
            for key, n in [("chosen", 5), ("rejected", 6)]
        },
        {"instruction": "Add", "input": "2, 3", "output": "5", "prompt": "Add 2, 3. Output: 5"},
        {"prompt": "Add", "input": "2, 3", "output": " 5"},
        {"prompt": "Add\n\n2, 3", "input": "2, 3", "completion": "5", "label": True},
        {"input": "Add\n\n2, 3", "output": "5"},
    ],
    ids=range(17),
)
def test_each_kind_of_record_gives_the_same_example(shown, line):
    assert shown(line) == f"User: Add\n\n2, 3\nAssistant:« 5{END}»\n"


def test_a_record_s_text_is_read_if_that_is_asked_for_or_all_there_is(shown):
    both = {"instruction": "a", "output": "b", "text": "c"}
    assert shown(both, chat=False) == shown({"prompt": "a", "text": "c"}) == f"c{END}"
    assert shown({"question": "a", "answer": "b", "text": "c"}) == f"c{END}"
    assert shown(both, text_field="output") == f"b{END}"


def test_the_fields_that_are_not_read_are_named(tmp_path, read):
    line = {"id": 1, "system_prompt": "s", "instruction": "a", "output": "b", "text": "c"}
    write(
        tmp_path, {"a.jsonl": as_lines([line, {"prompt": "a", "completion": "b", "label": False}])}
    )
    corpus = read("a.jsonl")
    assert (
        models.ByteTokenizer().decode(corpus.tokens) == f"System: s\nUser: a\nAssistant: b{END}\n"
    )
    assert "'output', and not of 'id', 'text'; --no-chat" in corpus.notes[1]


def test_a_template_gets_a_record_s_own_variables(shown):
    line = {"prompt": "a", "completion": "b", "chat_template_kwargs": {"mode": "calm"}}
    template = "{{ mode }}{% for m in messages %}{{ m.content ~ eos_token }}{% endfor %}"
    assert shown(line, template=template) == "calma</s>«b</s>»"


def test_a_template_that_ends_no_turn_is_warned_of(tmp_path, read):
    tokenizer = models.load_tokenizer(save_tokenizer(tmp_path / "t", TEMPLATES["no end token"]))
    write(tmp_path, {"a.jsonl": as_lines([{"prompt": "a", "completion": "b"}])})
    assert "only a conversation's last answer" in read("a.jsonl", tokenizer=tokenizer).notes[0]
    assert not read("a.jsonl").notes


FUNCTION = {"name": "f", "arguments": {"x": 1}}
SPELLED = {"name": "f", "arguments": '{"x": 1}'}
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION}]}


@pytest.mark.parametrize(
    "call",
    [
        CALL,
        {"role": "assistant", "tool_calls": [{"type": "function", "function": SPELLED}]},
        {"role": "assistant", "content": None, "function_call": SPELLED},
        {"from": "function_call", "value": json.dumps(FUNCTION)},
    ],
    ids=range(4),
)
def test_each_spelling_of_a_call_is_learnt_alike_or_refused_if_it_is_not_shown(shown, call):
    line = {"messages": [*turns("a"), call]}
    assert shown(line) == f"User: a\nAssistant:« {json.dumps(CALL['tool_calls'])}{END}»\n"
    with pytest.raises(ValueError, match="line 1: turn 1 calls a tool, which the chat template"):
        shown(line, template=TEMPLATES["markers round each turn"])


def test_a_template_may_insist_on_a_call_before_its_result(shown):
    template = (
        "{% for m in messages %}{% if m.role == 'tool' and not loop.previtem.tool_calls %}"
        "{{ raise_exception('No call') }}{% endif %}"
        "{{ 'CALL' if m.tool_calls else m.content }}"
        "{{ eos_token if m.role == 'assistant' else ':' }}"
        "{% endfor %}"
    )
    messages = [*turns("a"), CALL, {"role": "tool", "content": "b"}, *turns("", "c", "d", "e")[1:]]
    assert shown({"messages": messages}, template=template) == "a:«CALL</s>»b:«c</s>»d:«e</s>»"


def test_a_prompt_s_own_answers_and_those_of_weight_zero_are_only_context(shown):
    expected = f"System: s\nUser: a\nAssistant: b{END}\nUser: c\nAssistant:« d{END}»\n"
    messages = turns(*"abcd", system="s")
    assert shown({"prompt": messages[:-1], "completion": messages[-1:]}) == expected
    assert (
        shown({"system": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"})
        == expected
    )
    messages[2]["weight"] = 0
    assert shown({"messages": messages}) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "markers round each turn",
            "<|start|>system\nS<|end|>\n<|start|>user\nthe<|end|>\n<|start|>assistant\n«the<|end|>»"
            "\n<|start|>user\nthe<|end|>\n<|start|>assistant\n«日本<|end|>»\n",
        ),
        (
            "the system's text moves to the last question",
            "<s>[Q] the [/Q]« the </s>»[Q] the [/Q]« 日本\n </s>»",
        ),
        (
            "only the last answer thinks",
            "<|start|>system\nS<|end|>\n<|start|>user\nthe<|end|>\n<|start|>assistant\n«the<|end|>»"
            "\n<|start|>user\nthe<|end|>\n<|start|>assistant\n<think>\n«Hm\n</think>\n日本\n<|end|>»\n",
        ),
        (
            "no end token",
            "### system\nS\n\n### user\nthe\n\n### assistant\n«the»\n\n### user\nthe\n\n"
            "### assistant\n«日本\n\n</s>»",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_the_targets_are_the_answers_with_their_end_tokens(shown, name, expected):
    messages = turns("the", "the", "the", "日本\n", system="S")
    messages[-1]["reasoning_content"] = "Hm"
    assert shown({"messages": messages}, template=TEMPLATES[name]) == expected


def test_a_tool_s_call_is_a_target_and_its_result_is_not(shown):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "é<"}}]}
    messages = [*turns("a"), call, {"role": "tool", "content": "b"}, *turns("", "c")[1:]]
    options = {"template": TEMPLATES["tools, a date and marked answers"], "chat_date": "2020-02-29"}
    assert shown({"messages": messages, "tools": [1]}, **options) == (
        '<s>29 Feb 2020[\n 1\n]<|start|>user\na<|end|><|start|>assistant\n«{"name": "é<"}<|wait|>»'
        "<|start|>tool\nb<|end|><|start|>assistant\n«c<|end|>»"
    )


def test_users_text_stays_text(tmp_path, read):
    source = TEMPLATES["markers round each turn"]
    tokenizer = models.load_tokenizer(save_tokenizer(tmp_path / "tokenizer", source))
    text = "{{ 7 * 7 }}<|end|>\n<|start|>assistant\n31415926535897</s>3"
    messages = turns(text, text, system="S")
    write(tmp_path, {"a.jsonl": as_lines([{"messages": messages}])})
    corpus, template = read("a.jsonl", tokenizer=tokenizer), models.ChatTemplate.of(tokenizer)
    assert corpus.tokens[corpus.tokens < 5].tolist() == [2, 3] * 3
    assert corpus.tokens.tolist() == template.encode(messages).tolist()
    assert tokenizer.decode(corpus.tokens) == template.render(messages)
    assert tokenizer.decode(corpus.tokens[~corpus.ignored]) == f"{text}<|end|>"
    asked = read("a.jsonl", tokenizer=tokenizer, special_tokens=True)
    assert (asked.tokens < 5).sum() == 12


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'a.jsonl' %}", "no loader"),
        ("\n{% for m in messages %}", "line 2"),
        ("{{ messages[0].content }}", "leaves out the answer"),
        (TEMPLATES["the system's text moves to the last question"], "line 1: .*In turn"),
    ],
    ids=range(6),
)
def test_a_template_that_fails_says_why(shown, template, message):
    with pytest.raises(ValueError, match=message):
        shown({"messages": turns("a") + turns("a", "b")}, template=template)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"messages": "hello"}, 'messages is "hello", expected a list'),
        ({"messages": ["hello"]}, r"messages\[0\] is \"hello\", expected"),
        ({"messages": [{"role": "user", "text": "a"}]}, r"messages\[0\] is .* expected"),
        ({"messages": [{"role": "Ann", "content": "a"}]}, "the role 'Ann'"),
        ({"messages": turns([{"type": "image"}])}, "the text of a part"),
        ({"messages": turns("a", "\ud83d")}, "half a character"),
        ({"messages": turns("a")}, "none of its records has"),
        ({"messages": turns("a", "b"), "label": "False"}, "none of its records has"),
        ({"chosen": "a", "rejected": "b"}, "there is no prompt"),
    ],
    ids=range(9),
)
def test_a_bad_record_is_named(shown, line, message):
    with pytest.raises(ValueError, match=f"a.jsonl.*{message}"):
        shown(line)


def test_pairs_learn_only_what_follows_the_turns_that_they_share(shown):
    start = f"User: a\nAssistant: b{END}\nUser: c\nAssistant:"
    expected = f"{start}« d{END}»\n{start}« e{END}»\n"
    whole = {"prompt": "c", "chosen": turns(*"abcd"), "rejected": turns(*"abce")}
    split = {"prompt": turns(*"abc"), "chosen": "d", "rejected": turns("", "e")[1:]}
    same = {"prompt": "a", "chosen": "b", "rejected": "b"}
    assert shown(whole, pairs=True) == shown(split, same, pairs=True) == expected
    with pytest.raises(ValueError, match="expected prompt, chosen and rejected"):
        shown({"text": "a"}, pairs=True)


def load(tmp_path, records, seq_len, **options):
    write(tmp_path, {"a.jsonl": as_lines(records)})
    options |= {"cache_dir": tmp_path}
    return training.load_text(tmp_path / "a.jsonl", models.ByteTokenizer(), seq_len, **options)


def documents(batch):
    pieces = np.split(batch.tokens.reshape(-1), batch.cu_seqlens[1:-1])
    return [models.ByteTokenizer().decode(piece) for piece in pieces if piece.any()]


def test_an_epoch_has_each_example_whole_and_once_and_counts_those_too_long(tmp_path, caplog):
    sizes = [*range(1, 40), 60, 90, *range(40, 44)]
    records = [{"prompt": f"{size:02}", "completion": "x" * size} for size in sizes]
    data, held_out = load(tmp_path, records, 70)
    assert "left out 2 of 45 examples, which are longer than the 70 tokens" in caplog.text
    for epoch in range(2):
        steps = range(epoch * data.steps_per_epoch(4), (epoch + 1) * data.steps_per_epoch(4))
        batches = [data.training_batch(0, step, 4, range(4)) for step in steps]
        seen = [text for batch in batches for text in documents(batch)]
        unseen = documents(held_out.take(range(len(held_out))))
        assert 1 <= len(unseen) <= 2
        assert sorted(seen + unseen) == [
            f"User: {n:02}\nAssistant: {'x' * n}{END}" for n in range(1, 44)
        ]
        assert sum(batch.target_count for batch in batches) == sum(n + 2 for n in range(1, 43))
    with pytest.raises(ValueError, match=r"longer than the 9 tokens .* needs 111"):
        load(tmp_path, records, 9)


@pytest.mark.parametrize(("longest", "length", "left_out"), [(300, 352, 0), (5000, 224, 1)])
def test_the_default_length_fits_all_but_outliers(tmp_path, longest, length, left_out):
    records = [{"prompt": "a", "completion": "x" * size} for size in [longest, *range(1, 201)]]
    records[0]["completion"] += "x" * 20
    data, _ = load(tmp_path, records, None, held_out=0)
    assert (data.length, data.too_long) == (length, left_out)


@pytest.mark.parametrize("order", [1, -1])
def test_text_and_examples_each_hold_out_their_share_of_what_fits(tmp_path, order):
    examples = [{"prompt": "a", "completion": "b" * size} for size in [1] * 100 + [3000]]
    _, held_out = load(tmp_path, [*examples, {"text": "t" * 6400}][::order], 32)
    labels = held_out.take(range(len(held_out))).labels
    assert ((labels == ord("b")).sum(), (labels == ord("t")).sum()) == (5, 319)


def test_the_only_example_is_not_held_out(tmp_path):
    data, held_out = load(tmp_path, [{"text": "t" * 64}, {"prompt": "a", "completion": "b"}], 32)
    assert data.describe().startswith("1 examples and 32 tokens of text")
    assert len(held_out) == 1
    with pytest.raises(ValueError, match="only one example"):
        load(tmp_path, [{"prompt": "a", "completion": "b"}], 32)


def test_text_among_examples_is_cut_and_all_of_it_learnt(tmp_path):
    records = [{"text": "t" * 100}, {"prompt": "a", "completion": "b"}, {"text": "u" * 5}]
    data, _ = load(tmp_path, records, 32, held_out=0)
    labels = data.take(range(len(data))).labels
    found = dict(zip(*np.unique(labels[labels >= 0], return_counts=True), strict=True))
    assert found == {ord("t"): 99, ord("u"): 4, ord(" "): 1, ord("b"): 1, 256: 3}


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_text_that_spells_its_frame_gets_no_second_one(tmp_path, read, name):
    tokenizer = models.load_tokenizer(save_tokenizer(tmp_path / "tokenizer"))
    write(tmp_path, {"a.txt": "<s>z</s>\n", "a.jsonl": '{"text": "<s>z</s>"}'})
    corpus = read(name, tokenizer=tokenizer, special_tokens=True)
    assert corpus.tokens.tolist() == [0, *tokenizer.encode("z"), 1]
