"""What transformers saves beside the weights comes through training and export."""

import pytest
import transformers as hf

from tests.cli.support import BRIEF, succeed
from tests.peers.models.test_tokenizers import PROSE, byte_level, write


@pytest.mark.parametrize("flags", [(), ("--lora-rank", 2)], ids=["whole", "lora"])
@pytest.mark.parametrize("by_name", [False, True], ids=["folder", "hub"])
def test_an_export_carries_all_that_transformers_saved(flags, by_name, hub, tmp_path):
    base, run, out = (tmp_path / name for name in ("base", "run", "out"))
    tokenizer = hf.AutoTokenizer.from_pretrained(write(tmp_path, byte_level, "qwen3", {}))
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(base)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    config = hf.Qwen3Config(vocab_size=700, bos_token_id=1, eos_token_id=0, mine=[1], **sizes)
    model = hf.Qwen3ForCausalLM(config)
    model.generation_config.update(do_sample=True, top_k=7, eos_token_id=[0, 1])
    model.save_pretrained(base)
    hub.publish("owner/base", base)

    (tmp_path / "text.txt").write_text(PROSE)
    source = ("--model", "owner/base" if by_name else base, "--cache-dir", tmp_path / "tokens")
    succeed(
        "train",
        "--out",
        run,
        *source,
        "--data",
        tmp_path / "text.txt",
        *BRIEF,
        "--steps",
        1,
        *flags,
    )
    succeed("export", "--model", run, "--out", out)

    saved, exported = (
        {str(path.relative_to(at)): path.read_bytes() for path in at.rglob("*") if path.is_file()}
        for at in (base, out)
    )
    assert "additional_chat_templates/tool_use.jinja" in saved
    assert saved.keys() == exported.keys()
    assert {name for name in saved if saved[name] != exported[name]} == {
        "config.json",
        "model.safetensors",
    }
    before, after = (hf.AutoConfig.from_pretrained(at).to_dict() for at in (base, out))
    assert {key for key in before | after if before.get(key) != after.get(key)} == {"_name_or_path"}
