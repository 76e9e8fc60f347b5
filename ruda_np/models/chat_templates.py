"""Chat templates: from messages to the text and the ids that transformers gives for them."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from ruda_np.backend import HostArray
from ruda_np.comm import Communicator
from ruda_np.common.checks import brief, listing
from ruda_np.common.extras import import_extra
from ruda_np.common.json_files import JsonObject
from ruda_np.models.decoder import Decoder
from ruda_np.models.framing import add_end_token
from ruda_np.models.loading import load_tokenizer
from ruda_np.models.messages import Message, checked_messages
from ruda_np.models.tokenization import Tokenizer

BUILT_IN = {
    "plain": (
        "{{ start }}{{ 'Tools: ' ~ tools | tojson ~ '\\n' if tools }}{% for message in messages %}"
        "{{ message.role | capitalize }}:{{ ' ' if not message.content.startswith(' ') }}"
        "{{ message.content }}{{ message.tool_calls | tojson if message.tool_calls }}"
        "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
        "{{ 'Assistant:' if add_generation_prompt }}"
    ),
    "bare": (
        "{{ start }}{% for message in messages %}{{ message.content }}"
        "{{ eos_token if message.role == 'assistant' }}{% endfor %}"
    ),
}

JINJA_SUFFIXES = (".jinja", ".jinja2", ".j2")

_FILE = "chat_template.jinja"
_NAMED_FILE = re.compile(r"additional_chat_templates/(.+)\.jinja")
_OLD_FILE = "chat_template.json"
STAND_IN = "\x1a"
"""For an answer, to find where it lies. No answer begins or ends with this control character."""


class Rendered(NamedTuple):
    text: str
    literal: list[tuple[int, int]]
    """Where users' text spells a marker."""


class ChatTemplate:
    """A Jinja template for a tokenizer. It runs in Jinja's sandbox, as it may come from anyone.

    `source` is its text, or several by name, as "default" and "tool_use". `date` is the day that
    it is told, as in "2026-01-31"; the default is today.
    """

    def __init__(
        self, tokenizer: Tokenizer, source: str | Mapping[str, str], *, date: str | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self._sources = {"default": source} if isinstance(source, str) else dict(source)
        if "default" not in self._sources:
            raise ValueError(f"no chat template is named 'default', only {listing(self._sources)}")
        self._day = datetime.date.fromisoformat(date) if date else datetime.date.today()

    @classmethod
    def of(cls, tokenizer: Tokenizer, *, date: str | None = None) -> Self:
        """The tokenizer's own. One that has none gets "plain"."""
        return cls(tokenizer, own_sources(tokenizer) or _built_in("plain", tokenizer), date=date)

    @classmethod
    def named(cls, tokenizer: Tokenizer, name: str, *, comm: Communicator | None = None) -> Self:
        """The built-in "plain" or "bare", a Jinja file, or that of the model of this name."""
        if name in BUILT_IN:
            return cls(tokenizer, _built_in(name, tokenizer))
        read = (comm or Communicator()).run_on_root
        if name.endswith(JINJA_SUFFIXES) or read(Path(name).is_file):
            source = read(lambda: _decoded(Path(name).read_bytes(), name))
            if "messages" not in source or name.lower().endswith(".json"):
                raise ValueError(f"{name} is no Jinja template of `messages`; or name its model")
            return cls(tokenizer, source)
        if not (sources := own_sources(load_tokenizer(name, comm=comm))):
            raise ValueError(f"{name} has no chat template; choose another, or plain")
        return cls(tokenizer, sources)

    @property
    def source(self) -> str:
        return self._sources["default"]

    def attach(self, model: Decoder) -> None:
        """Make this the model's own, so that it is saved with it and its turns end generation."""
        if own_sources(self.tokenizer) != self._sources:
            files = self.tokenizer.files.items()
            kept = {k: v for k, v in files if k != _OLD_FILE and not _NAMED_FILE.fullmatch(k)}
            for name, source in self._sources.items():
                path = _FILE if name == "default" else f"additional_chat_templates/{name}.jinja"
                kept[path] = source.encode()
            self.tokenizer.files = kept
        model.tokenizer = self.tokenizer
        if self.end_id is not None:
            add_end_token(model, self.end_id)

    @property
    def end_id(self) -> int | None:
        """The token that ends the assistant's turn, or else a document."""
        return self.tokenizer._markers.get(self._turn_end or "", self.tokenizer.eos_id)

    @functools.cached_property
    def _turn_end(self) -> str | None:
        """The marker that follows an answer."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": STAND_IN}]
        found = self._marker.match(self.render(turns).rpartition(STAND_IN)[2].lstrip())
        return found[0] if found else None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """The text. `variables` go to the template, as `tools` and `enable_thinking` do."""
        turns = checked_messages(list(messages), "messages")
        if not continue_final_message:
            return self._text(turns, add_generation_prompt, variables)
        if add_generation_prompt or not turns:
            raise ValueError("continue_final_message needs a message, and no add_generation_prompt")
        content = turns[-1]["content"]
        turns[-1] |= {"content": content + STAND_IN}
        text, found, _ = self._text(turns, False, variables).rpartition(STAND_IN)
        if not found:
            raise ValueError("the chat template does not show the last message, to continue it")
        return text

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = False,
        *,
        special_tokens: bool = False,
        **variables: Any,
    ) -> HostArray:
        """The ids. A marker that a message spells stays text, unless `special_tokens` is set."""
        given = [checked_messages(list(messages), "messages"), variables]
        hide, show = self._disguise(given, special_tokens)
        turns, variables = hide(given)
        text, literal = show(self._text(turns, add_generation_prompt, variables))
        return self.tokenizer._encode_marked([text], [literal])[0].ids

    @functools.cached_property
    def _marker(self) -> re.Pattern[str]:
        spellings = sorted(self.tokenizer._markers, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def _disguise(
        self, given: Any, special_tokens: bool
    ) -> tuple[Callable[[Any], Any], Callable[[str], Rendered]]:
        """Functions that hide the markers which users spell, and show them again in the result."""
        texts: list[str] = []
        _map_strings(given, texts.append)
        if special_tokens or not any(map(self._marker.search, texts)):
            return lambda value: value, lambda text: Rendered(text, [])
        # Digits pass through any filter of a template unchanged.
        key, spellings = "31415926535897", list(self.tokenizer._markers)
        while any(key in text for text in texts):
            key += "7"

        def hide(text: str) -> str:
            return self._marker.sub(lambda found: f"{key}{spellings.index(found[0]):08}", text)

        def show(text: str) -> Rendered:
            shown, *rest = text.split(key)
            literal = []
            for part in rest:
                spelling = spellings[int(part[:8])]
                literal.append((len(shown), len(shown) + len(spelling)))
                shown += spelling + part[8:]
            return Rendered(shown, literal)

        return lambda value: _map_strings(value, hide), show

    def _text(self, turns: list[Message], prompts: bool, variables: Mapping[str, Any]) -> str:
        has_tools = variables.get("tools") and "tool_use" in self._sources
        template = _compiled(self._sources["tool_use" if has_tools else "default"])
        known = {**self.tokenizer._special_tokens, "tools": None, "documents": None}
        known |= {"strftime_now": lambda form: self._day.strftime(form), **variables}
        try:
            return template.render(known, messages=turns, add_generation_prompt=prompts)
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template refuses these messages: {error}") from None


def own_sources(tokenizer: Tokenizer) -> dict[str, str]:
    """A tokenizer's templates by name, from the file that transformers would take them from."""
    files, sources = getattr(tokenizer, "files", {}), {}
    for path, data in files.items():
        if path == _FILE or (named := _NAMED_FILE.fullmatch(path)):
            source = _decoded(data, path)
            sources["default" if path == _FILE else named[1]] = source  # type: ignore[index]
    for path in () if sources else ("tokenizer_config.json", _OLD_FILE):
        match JsonObject.parse(files.get(path, b"{}"), path).get("chat_template"):
            case None | "":
                continue
            case str(source):
                return {"default": source}
            case [*listed] if all(
                isinstance(x, dict) and {"name", "template"} <= {*x} for x in listed
            ):
                return {each["name"]: each["template"] for each in listed}
            case other:
                raise ValueError(f"{path}: chat_template is {brief(other)}, expected its text")
    return sources


def _decoded(data: bytes, name: str) -> str:
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeError as error:
        raise ValueError(f"{name} is not UTF-8: {error}") from None


def _built_in(name: str, tokenizer: Tokenizer) -> str:
    """The start and end tokens are spelled out, as not every tokenizer's files name them."""
    start, end = (
        json.dumps("" if token is None else tokenizer.decode([token]), ensure_ascii=False)
        for token in (tokenizer.bos_id, tokenizer.eos_id)
    )
    source = BUILT_IN[name].replace("{{ start }}", "" if start == '""' else f"{{{{ {start} }}}}")
    return source.replace("eos_token", end)


def _map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    """With the settings and the helpers that templates on the hub are written for."""
    jinja, sandbox = import_extra("jinja2", "hf"), import_extra("jinja2.sandbox", "hf")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )

    def refuse(message: str) -> None:
        raise ValueError(message)

    environment.globals["raise_exception"] = refuse
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # Some templates mark the answers, which are found here without that.
    unmarked = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
    try:
        return environment.from_string(unmarked)
    except jinja.TemplateSyntaxError as error:
        raise ValueError(f"the chat template, line {error.lineno}: {error.message}") from None
