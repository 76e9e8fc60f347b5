import os
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ruda_np.checkpoint import run_folder
from ruda_np.cli._runs import settings_file
from ruda_np.cli._runs.distill_settings import DistillSettings
from ruda_np.cli._runs.train_settings import TrainSettings


def gather_settings(kind, *sources):
    return kind.resolve(settings_file.gather_settings(kind, *sources))


def to_toml(found):
    return run_folder.to_toml(found.command, asdict(found))


def from_file(path, content, kind=TrainSettings, **flags):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return gather_settings(kind, flags, path)


def test_flags_come_before_the_file_and_the_file_before_defaults(tmp_path):
    text = "steps = 40\r\nbatch-size = 2\r\nrecompute = true\r\nlr = 1\r\ndata = 'a.txt'"
    found = from_file(
        tmp_path / "s.toml", text.encode("utf-16"), batch_size=5, recompute=False, seed=None
    )
    assert (found.steps, found.batch_size, found.recompute, found.seed) == (40, 5, False, 0)
    assert (found.lr, found.data, found.warmup_steps) == (1.0, ("a.txt",), 2)


def test_the_file_may_be_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"steps = 7\n")
    os.close(writing)
    assert gather_settings(TrainSettings, {}, Path(f"/dev/fd/{reading}")).steps == 7
    os.close(reading)


def test_every_path_expands_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    names = ("data", "eval_data", "cache_dir", "teacher", "student")
    found = vars(gather_settings(DistillSettings, dict.fromkeys(names, "~/x"), None))
    assert {found[name] for name in names} == {"/home/me/x", ("/home/me/x",)}
    assert gather_settings(TrainSettings, {"model": "~/x"}, None).model == "/home/me/x"


def test_defaults_follow_the_kind_of_run():
    def resolved(**flags):
        found = gather_settings(TrainSettings, flags, None)
        return found.optimizer, found.lr, found.lora_alpha

    assert resolved() == resolved(model="a/b", from_scratch=True) == ("muon", 6e-3, None)
    assert resolved(model="a/b") == ("muon", 1e-4, None)
    assert resolved(model="a/b", lora_rank=4) == ("adamw", 1e-3, 8.0)
    assert resolved(model="a/b", lora_rank=4, lr=0.0, optimizer="muon") == ("muon", 0.0, 8.0)


@pytest.mark.parametrize(
    ("kind", "base"), [(TrainSettings, ""), (DistillSettings, "teacher = 't'")]
)
def test_only_a_new_bfloat16_run_iterates_in_bfloat16_unasked(tmp_path, kind, base):
    path = tmp_path / "s.toml"
    new = from_file(path, f"dtype = 'bfloat16'\noptimizer = 'muon'\n{base}", kind)
    resumed = gather_settings(kind, {}, None, path)
    assert (new.muon_dtype, resumed.muon_dtype) == ("bfloat16", "float32")
    assert (new.weight_rounding, resumed.weight_rounding) == ("dithered", "nearest")
    assert from_file(path, to_toml(new), kind, optimizer="adamw").muon_dtype is None
    assert from_file(path, to_toml(new), kind, dtype="float32").weight_rounding is None


def test_saved_paths_serve_from_any_folder(tmp_path, monkeypatch):
    (tmp_path / "[x]" / "base").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "[x]")
    found = gather_settings(TrainSettings, {"model": "base", "data": ["base", "*.txt"]}, None)
    assert found.model == f"{tmp_path}/[x]/base"
    assert found.data == (found.model, f"{tmp_path}/[[]x]/*.txt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step = 3", "s.toml: 'step' is not a setting of train; did you mean steps"),
        ("steps = 3.0", "s.toml: steps is 3.0, expected an integer from 1"),
        ("steps = true", "steps is True"),
        ("lr = nan", "lr is nan"),
        ("lr = '1e-3'", "lr is '1e-3', expected a number"),
        ("dtype = 'fp32'", "expected one of 'float32', 'float64'"),
        ("data = [1]", "data is 1, expected a string"),
        ("seq_len = 1\nseq-len = 2", "seq_len is set twice"),
        ("out = 'run'", "pass --out on the command line"),
        ("steps = 1\nlr 3", "s.toml is not valid TOML.*line 2"),
        ("lora_rank = 4", "--lora-rank needs --model"),
        ("model = 'a'\nlayers = 4", "--layers does not go with --model"),
        ("muon_dtype = 'float16'", "expected one of 'float32', 'bfloat16'"),
        ("weight_rounding = 'dithered'", "--weight-rounding dithered needs --dtype bfloat16"),
        ("optimizer = 'adamw'\nmuon_dtype = 'bfloat16'", "--muon-dtype needs --optimizer muon"),
        ("model = 'a'\nlora_rank = 4\nmuon_coefficients = 'polar_express'", "needs --optimizer"),
        ("held_out = 0", "give --eval-data"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        from_file(tmp_path / "s.toml", text)


VALUES = st.one_of(
    st.booleans(), st.integers(), st.integers(0, 64), st.floats(), st.text(), st.lists(st.text())
)


@pytest.mark.parametrize(
    ("kind", "base"), [(TrainSettings, {}), (DistillSettings, {"teacher": "t"})]
)
def test_any_settings_are_refused_or_survive_a_trip_through_toml(tmp_path, kind, base):
    accepted = []

    @settings(max_examples=200)
    @given(st.sampled_from([setting.name for setting in fields(kind)]), VALUES)
    def fuzz(name, value):
        try:
            accepted.append(gather_settings(kind, {**base, name: value}, None))
        except ValueError:
            return
        assert from_file(tmp_path / "s.toml", to_toml(accepted[-1]), kind) == accepted[-1]

    fuzz()
    assert len(accepted) > 10


def test_any_file_is_read_or_refused(tmp_path):
    pieces = [
        "steps",
        "data",
        " = ",
        "[",
        "]",
        "{",
        "}",
        '"',
        "1",
        "9" * 5000,
        "e",
        ".",
        "\n",
        "1979-05-27",
    ]

    @settings(max_examples=200)
    @given(st.lists(st.sampled_from(pieces) | st.text(max_size=2)))
    def fuzz(parts):
        with suppress(ValueError):
            assert from_file(tmp_path / "s.toml", "steps = " + "".join(parts)).steps >= 1

    fuzz()


@pytest.mark.parametrize(
    ("saved", "flags", "expected"),
    [
        ({}, {"dtype": "float32"}, None),
        ({}, {"dtype": "bfloat16"}, "bfloat16"),
        ({}, {"dtype": "float32", "muon_dtype": "bfloat16"}, "bfloat16"),
        ({"muon_dtype": "float32"}, {"dtype": "bfloat16"}, "float32"),
        ({"muon_dtype": "float32"}, {"optimizer": "adamw"}, None),
        ({"muon_coefficients": "polar_express"}, {"optimizer": "adamw"}, None),
    ],
)
def test_muon_settings_in_a_file_go_with_what_a_flag_overrules(tmp_path, saved, flags, expected):
    path = tmp_path / "settings.toml"
    path.write_text(to_toml(TrainSettings.resolve({"dtype": "bfloat16", **saved})))
    assert gather_settings(TrainSettings, flags, path).muon_dtype == expected
