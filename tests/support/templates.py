"""Chat templates with the habits of those on the hub, and a small tokenizer for them."""

import json

MARKERS = ("<s>", "</s>", "<|start|>", "<|end|>", "<|wait|>")

TEMPLATES = {
    "markers round each turn": """\
{% for m in messages %}
  {% if loop.first and m.role != 'system' %}{{ '<|start|>system\nBe brief.<|end|>\n' }}{% endif %}
{{ '<|start|>' + m.role + '\n' + m.content | trim + '<|end|>\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}""",
    "the system's text moves to the last question": """\
{{- bos_token }}
{%- set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}
{%- for m in messages if m.role != 'system' %}
  {%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('In turn') }}{% endif %}
  {%- if m.role == 'user' %}{{ '[Q] ' ~ (system if loop.last else '') ~ m.content ~ ' [/Q]' }}
  {%- else %}{{ ' ' ~ m.content ~ ' ' ~ eos_token }}{% endif %}
{%- endfor %}""",
    "only the last answer thinks": """\
{%- for m in messages %}
  {{- '<|start|>' ~ m.role ~ '\n' }}
  {%- if m.role == 'assistant' and loop.last %}
    {{- '<think>\n' ~ m.reasoning_content | default('') ~ '\n</think>\n' }}
  {%- endif %}
  {{- m.content ~ '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\n<think>\n' }}{% endif %}""",
    "tools, a date and marked answers": """\
{{- bos_token ~ strftime_now('%d %b %Y') ~ (tools | tojson(indent=1) if tools else '') }}
{%- for m in messages %}
  {{- '<|start|>' ~ m.role ~ '\n' }}
  {%- if m.role != 'assistant' %}{{ m.content ~ '<|end|>' }}{% continue %}{% endif %}
  {%- generation %}
    {%- if m.tool_calls %}{{ m.tool_calls[0].function | tojson ~ '<|wait|>' }}
    {%- else %}{{ m.content ~ '<|end|>' }}{% endif %}
  {%- endgeneration %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}""",
    "no end token": """\
{% for m in messages %}{{ '### ' ~ m.role ~ '\n' ~ m.content ~ '\n\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '### assistant\n' }}{% endif %}""",
}


def save_tokenizer(folder, template=None):
    """A byte-level BPE that puts <s> and </s> round a text."""
    import tokenizers

    from ruda_np.data.documents import builtin_text

    pieces = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pieces(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=list(MARKERS),
        initial_alphabet=pieces.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([builtin_text()[:5000], "\n\n" * 99], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    settings |= {"chat_template": template} if template else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
