"""What passed through a model's modules, and the file that holds it."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ruda_np.autograd import trees
from ruda_np.backend import HostArray, is_float
from ruda_np.common import checks, safetensors
from ruda_np.common.files import atomic_write
from ruda_np.common.json_files import JsonObject

INPUT, OUTPUT = "input", "output"
OUTPUT_GRADIENT, INPUT_GRADIENT = "gradient of the output", "gradient of the input"
GRADIENT_OF = {INPUT: INPUT_GRADIENT, OUTPUT: OUTPUT_GRADIENT}

FORMAT_NAME = "ruda_np.trace"
FORMAT_VERSION = 1

DTYPE = checks.optional(checks.one_of("float64", "float32", "float16", "bfloat16"))
STEPS = checks.optional(checks.each(checks.integer(1)))

_IN_FILES = {
    INPUT: "input",
    OUTPUT: "output",
    INPUT_GRADIENT: "input_grad",
    OUTPUT_GRADIENT: "output_grad",
}
_FROM_FILES = {spelling: what for what, spelling in _IN_FILES.items()}
_KEY = re.compile(
    r"(?P<name>.*):(?:(?P<what>(?:in|out)put(?:_grad)?)(?:#(?P<call>\d{1,9}))?|(?P<kind>grad|argument))"
)


class Point(NamedTuple):
    """A place in a model. The input and the output are a call's first float tensor of each."""

    module: str
    what: str
    """One of the four names above, or "gradient of <parameter>"."""

    call: int = 0
    """Counts the calls of a module that is used more than once."""

    @classmethod
    def of_parameter(cls, path: str) -> "Point":
        module, _, name = path.rpartition(".")
        return cls(module, f"gradient of {name}")

    @property
    def is_forward(self) -> bool:
        return self.what in GRADIENT_OF

    @property
    def is_parameter(self) -> bool:
        return self.what not in _IN_FILES

    @property
    def gradient(self) -> "Point":
        return self._replace(what=GRADIENT_OF[self.what])


RESULT = Point("", OUTPUT)


@dataclass(repr=False)
class Trace:
    """One pass of a model, or the steps of one decoding."""

    values: dict[Point, HostArray] = field(default_factory=dict)
    """The forward pass, then the backward pass."""

    inputs: Sequence[Any] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """With `inputs`, the call of our model that the pass should equal."""

    steps: Sequence[int] | None = None
    """In decoding, how many tokens of each row each call of the model was fed."""

    dtype: str | None = None
    """What the model computed in, if not the narrowest dtype among the tensors."""

    @property
    def cotangent(self) -> HostArray | None:
        return self.values.get(RESULT.gradient)

    def __repr__(self) -> str:
        modules = {point.module for point in self.values}
        return f"<Trace of {len(self.values)} tensors in {len(modules)} modules>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, which replaces any at that path once it is whole."""
        arguments = {**{str(n): value for n, value in enumerate(self.inputs)}, **self.keywords}
        options = {name: value for name, value in arguments.items() if not trees.is_array(value)}
        metadata = {"format": FORMAT_NAME, "version": str(FORMAT_VERSION)}
        for name, value in options.items():
            try:
                json.dumps(value)
            except TypeError:
                raise ValueError(
                    f"Trace.save: argument {name} is {checks.brief(value)}, expected an array or "
                    "JSON data; give the trace to compare_trace unsaved"
                ) from None
        if options:
            metadata["arguments"] = json.dumps(options)
        if self.steps:
            metadata["steps"] = json.dumps(list(self.steps))
        if self.dtype:
            metadata["dtype"] = self.dtype
        arrays = {f"{name}:argument": x for name, x in arguments.items() if name not in options}
        arrays |= {_key(point): value for point, value in self.values.items()}
        arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
        layout = {key: (array.dtype, array.shape) for key, array in arrays.items()}
        with atomic_write(Path(path)) as file:
            file.writelines(safetensors.encode(layout, arrays.values(), metadata))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        entries, metadata = safetensors.read_header(safetensors.OpenFile(Path(path)))
        metadata = JsonObject(metadata, f"{path}'s metadata")
        if metadata.get("format") != FORMAT_NAME:
            raise metadata.refusal("format", f'"{FORMAT_NAME}": this is not a trace')
        if metadata.get("version") != str(FORMAT_VERSION):
            raise metadata.refusal("version", f'"{FORMAT_VERSION}"; a newer ruda_np may read it')
        arguments = dict(_json(metadata, "arguments").section("arguments"))
        steps = _json(metadata, "steps").value("steps", STEPS)
        trace = cls(steps=steps, dtype=metadata.value("dtype", DTYPE))
        for key, entry in entries.items():
            if not (parts := _KEY.fullmatch(key)):
                raise ValueError(
                    f"{path} has a tensor {checks.brief(key)}, expected a name that ends in "
                    ":input, :output, :input_grad, :output_grad, :grad or :argument"
                )
            array = entry.read(0, entry.size).reshape(entry.shape)
            if parts["kind"] == "argument":
                arguments[parts["name"]] = array
                continue
            if not is_float(array.dtype):
                raise ValueError(f"{path}: {checks.brief(key)} is {entry.code}, expected floats")
            point = Point.of_parameter(parts["name"])
            if not parts["kind"]:
                point = Point(parts["name"], _FROM_FILES[parts["what"]], int(parts["call"] or 0))
            if trace.values.setdefault(point, array) is not array:
                raise ValueError(f"{path} has {checks.brief(_key(point))} under two names")
        count = sum(map(str.isdecimal, arguments))
        if missing := [n for n in range(count) if str(n) not in arguments]:
            raise ValueError(f"{path} lacks {missing[0]}:argument; they are numbered from 0")
        trace.inputs = [arguments.pop(str(n)) for n in range(count)]
        trace.keywords = arguments
        return trace


def _key(point: Point) -> str:
    if point.is_parameter:
        name = point.what.removeprefix("gradient of ")
        return f"{point.module}.{name}:grad".removeprefix(".")
    return f"{point.module}:{_IN_FILES[point.what]}" + (f"#{point.call}" if point.call else "")


def _json(metadata: JsonObject, key: str) -> JsonObject:
    """The metadata holds only strings, so one with more structure is JSON text."""
    text = metadata.value(key, checks.optional(checks.TEXT)) or "null"
    return JsonObject.parse(f'{{"{key}": {text}}}', f"{key} in {metadata.where}")
