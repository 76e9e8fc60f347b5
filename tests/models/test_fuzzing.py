"""Altered files give a working model or a clear refusal, never another kind of error."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ruda_np import models
from tests.models.support import IDS, KINDS, adapted, tiny
from tests.models.variants import VARIANTS, any_tiny

WORDS = ["yarn", "llama3", "linear", "gelu", "F32", "qwen3_5", "bert", "full_attention", "../a"]
KEYS = ["type", "rope_type", "factor", "rope_theta", "shape", "dtype", "data_offsets"]
EXTRA_KEYS = ["rope_scaling", "layer_types", "text_config", "id2label", "full_attention_interval"]
EXTRA_KEYS += ["sliding_window", "time_step_limit", "num_local_experts"]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.sampled_from([2**31 - 1, 2**63, 10**400, *WORDS])
    | st.floats()
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=4,
)


@st.composite
def altered(draw, document):
    """The JSON object with one key, at any depth, dropped or given another value."""
    key, result = draw(st.sampled_from([*document, *EXTRA_KEYS])), dict(document)
    old = result.pop(key, None)
    if isinstance(old, dict) and draw(st.integers(0, 3)):
        result[key] = draw(altered(old))
    elif draw(st.integers(0, 5)):
        result[key] = draw(VALUES)
    return result


def load_or_refuse(folder):
    try:
        model = models.load(folder)
    except (ValueError, FileNotFoundError) as error:
        message = str(error)
    else:
        assert model(IDS[:1]).shape[0] == 1
        return
    assert str(folder) in message
    assert len(message) < 2000


def fuzz_json(path):
    @settings(max_examples=40)
    @given(altered(json.loads(path.read_text())))
    def check(document):
        path.write_text(json.dumps(document))
        load_or_refuse(path.parent)

    check()


@pytest.mark.parametrize("kind", [*KINDS, *VARIANTS])
def test_altered_config(kind, tmp_path):
    models.save(any_tiny(kind), tmp_path)
    fuzz_json(tmp_path / "config.json")


def test_altered_adapter_config(tmp_path):
    models.save(tiny("gpt2"), tmp_path)
    models.save_adapter(adapted(tiny("gpt2")), tmp_path, overwrite=True)
    fuzz_json(tmp_path / "adapter_config.json")


def test_altered_index(tmp_path):
    models.save(tiny(), tmp_path, max_file_bytes=9000)
    path = tmp_path / "model.safetensors.index.json"

    @settings(max_examples=100)
    @given(altered(json.loads(path.read_text())).map(json.dumps).map(str.encode) | st.binary())
    def check(data):
        path.write_bytes(data)
        load_or_refuse(tmp_path)

    check()


def test_altered_safetensors_header(tmp_path):
    models.save(tiny(), tmp_path)
    path = tmp_path / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")

    @settings(max_examples=100)
    @given(altered(json.loads(data[8:end])), st.sampled_from([0, 0, 0, 0, -1, 2**62]))
    def check(header, error):
        encoded = json.dumps(header).encode()
        path.write_bytes((len(encoded) + error).to_bytes(8, "little") + encoded + data[end:])
        load_or_refuse(tmp_path)

    check()
