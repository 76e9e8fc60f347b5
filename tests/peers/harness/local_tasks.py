"""Tasks for lm-evaluation-harness that need no download, and what a backend answers to them."""

import json

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

from ruda_np.data.documents import builtin_text

WORDS = builtin_text().split()[:3000]

_LOADER = """\
import json
import datasets

def load(**_):
    with open(__file__.replace("loader.py", "documents.json")) as file:
        rows = datasets.Dataset.from_list(json.load(file))
    return {"test": rows, "train": rows}
"""
_CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
_GENERATION = {
    "output_type": "generate_until",
    "doc_to_text": "question",
    "doc_to_target": "{{choices[answer]}}",
    "generation_kwargs": {"until": ["\n\n", "n the", "as"], "max_gen_toks": 12, "do_sample": False},
    "metric_list": [{"metric": "exact_match"}],
}
TASKS = {
    "choice": _CHOICE,
    "choice_few_shot": {**_CHOICE, "num_fewshot": 2},
    "letters": {**_CHOICE, "doc_to_choice": ["a", "b", "c"], "num_fewshot": 1},
    # This metric also scores each choice after an empty context.
    "unconditional": {**_CHOICE, "metric_list": [{"metric": "acc_mutual_info"}]},
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{question}} ",
        "doc_to_target": "{{choices[answer]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "begun_answer": {**_CHOICE, "gen_prefix": "It is"},
    "generation": _GENERATION,
    "generation_few_shot": {**_GENERATION, "num_fewshot": 2},
}


def write_tasks(folder, documents=6, longest=30):
    """Questions of up to `longest` words, and texts of four times that."""
    rng, rows = np.random.default_rng(0), []

    def passage(start, count):
        return " ".join(WORDS[start : start + count])

    for size in np.linspace(1, longest, documents, dtype=int):
        start, *others = rng.integers(len(WORDS) - 4 * longest, size=3)
        choices = [passage(first, rng.integers(1, 4)) for first in (start + size, *others)]
        question, text = passage(start, size), passage(start, 4 * size)
        rows.append({"question": question, "choices": choices, "answer": 0, "text": text})
    (folder / "documents.json").write_text(json.dumps(rows))
    (folder / "loader.py").write_text(_LOADER)
    for name, task in TASKS.items():
        fields = {"task": name, "test_split": "test", "fewshot_split": "train", **task}
        lines = [f"{key}: {json.dumps(value)}" for key, value in fields.items()]
        lines.append("custom_dataset: !function loader.load")
        (folder / f"{name}.yaml").write_text("\n".join(lines))
    return folder


def evaluate(folder, backend, names=TASKS, **options):
    """Each task's metrics, and its responses in order."""
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    found = lm_eval.simple_evaluate(
        backend, tasks=list(names), task_manager=manager, bootstrap_iters=0, **options
    )
    responses = {
        name: [each for sample in samples for [each] in sample["resps"]]
        for name, samples in found["samples"].items()
    }
    metrics = {
        name: {key: value for key, value in results.items() if not isinstance(value, str)}
        for name, results in found["results"].items()
    }
    return metrics, responses
