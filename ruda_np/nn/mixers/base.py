"""The contract between a decoder and its token mixers, and their registry."""

import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from ruda_np import ops
from ruda_np.autograd import Operand, Parameter, Tensor
from ruda_np.backend import DTypeLike
from ruda_np.common.checks import kind_of
from ruda_np.common.fields import constraints_of
from ruda_np.nn.caches import Cache, InputCache, StateCache
from ruda_np.nn.module import Module
from ruda_np.nn.sequences import SequenceContext
from ruda_np.nn.tensor_plans import TensorPlan, TensorShare
from ruda_np.ops import checks as check

if TYPE_CHECKING:
    from ruda_np.models import DecoderConfig


class Mixer(Module):
    """A causal layer along a sequence. A subclass needs only `__init__` and `forward`.

    `forward(x, sequence, cache)` maps [B, T, hidden_size] to the same shape. `sequence` is the
    call's `SequenceContext`, and `cache` is None or what `new_cache` gave. x holds no padding.
    """

    Options: ClassVar[type[Any] | None] = None
    """A dataclass of the settings that `DecoderConfig.mixer_options` holds for this mixer. Each
    field has a default, and a type that JSON can hold, against which values are checked."""

    handles_documents: ClassVar[bool] = False
    """Whether `forward` keeps apart the documents of `sequence.cu_seqlens`, and leaves a row in the
    cache for each. If not, a block calls it once for each document."""

    handles_context: ClassVar[bool] = False
    """Whether `forward` can work on `sequence.stretch`, a context rank's share of the tokens, with
    its documents. If not, a block gathers all tokens for it, which is right and saves nothing.
    A subclass with a `forward` of its own has to say so again."""

    block_attribute: ClassVar[str] = "mixer"
    """Its name in a block, and so in the names of its weights."""

    tensor_share: TensorShare | None = None
    """This rank's part, once tensor parallelism has split the layer."""

    hidden_size: int

    @classmethod
    def from_config(
        cls, config: "DecoderConfig", layer: int, *, dtype: DTypeLike, device: str
    ) -> Self:
        """The mixer of that layer. By default it is `cls(config.hidden_size, **options)`."""
        options = config.mixer_options.get(config.layer_types[layer], {})
        build: Callable[..., Self] = cls
        return build(config.hidden_size, **options).to(dtype=dtype, device=device)

    def new_cache(self, batch: int, capacity: int) -> Cache:
        """An empty cache for that many rows, of about `capacity` tokens each.

        By default a block keeps the mixer's inputs, and passes them all again with `cache=None`.
        """
        return InputCache()

    def tensor_plan(self) -> TensorPlan | None:
        """How tensor parallelism divides the layer. By default it stays whole."""
        return None

    def muon_matrices(self) -> list[Parameter]:
        """The parameters that suit Muon: by default, those whose role is "matrix"."""
        return [parameter for parameter in self.parameters() if parameter.role == "matrix"]

    def with_sequence(
        self,
        mix: Callable[[Operand, SequenceContext, Any], Tensor],
        x: Operand,
        sequence: SequenceContext | None,
        cache: Cache | None,
        cu_seqlens: Any = None,
    ) -> Tensor:
        """`mix(x, sequence, cache)` as a block calls it, for a `forward` that also works alone.

        It checks x against `self.hidden_size`, makes the sequence if there is none, lays packed
        rows end to end, and counts the cache's tokens.
        """
        name = type(self).__name__
        check.float_dtype(name, x=x)
        if len(shape := x.shape) != 3 or shape[2] != self.hidden_size:
            check.shape(name, "x", x, ("B", "T", self.hidden_size))
        if sequence is None:
            sequence = SequenceContext.of(name, shape, cu_seqlens, cache)
        elif cu_seqlens is not None or not isinstance(sequence, SequenceContext):
            raise ValueError(
                f"{name}: sequence is a {kind_of(sequence)}, expected a SequenceContext or "
                "the keyword cu_seqlens, and not both"
            )
        if sequence.cu_seqlens is None or shape[0] == 1:
            y = mix(x, sequence, cache)
        else:
            y = ops.reshape(mix(ops.reshape(x, (1, -1, shape[2])), sequence, cache), shape)
        if cache is not None:
            sequence._count_into(cache)
        return y


class RecurrentMixer(Mixer):
    """The base of the built-in mixers whose state has a fixed size. Each supplies `_mix`."""

    handles_documents = True

    @classmethod
    def from_config(
        cls, config: "DecoderConfig", layer: int, *, dtype: DTypeLike, device: str
    ) -> Self:
        build: Callable[..., Self] = cls
        return build(
            config.hidden_size,
            eps=config.norm_eps,
            init_std=config.initializer_range,
            dtype=dtype,
            device=device,
            **config.mixer_options[config.layer_types[layer]],
        )

    def forward(
        self,
        x: Operand,
        sequence: SequenceContext | None = None,
        cache: StateCache | None = None,
        *,
        cu_seqlens: Any = None,
    ) -> Tensor:
        """[B, T, hidden_size] → the same shape.

        `cu_seqlens` cuts the B·T tokens into documents that do not see each other. With `cache`,
        x follows the tokens that it has seen.
        """
        return self.with_sequence(self._mix, x, sequence, cache, cu_seqlens)

    def _mix(self, x: Operand, sequence: SequenceContext, cache: Any) -> Tensor:
        raise NotImplementedError

    def _where(self, sequence: SequenceContext) -> dict[str, Any]:
        """The ops' keywords. `context` only if in use, as a user's convolution may not take it."""
        return {"cu_seqlens": sequence.cu_seqlens, **check.given(context=sequence.stretch)}


MixerT = TypeVar("MixerT", bound=type[Mixer])

_registry: dict[str, type[Mixer]] = {}


def registered_mixers() -> Mapping[str, type[Mixer]]:
    """The mixers that `layer_types` can name."""
    return MappingProxyType(_registry)


def register_mixer(name: str) -> Callable[[MixerT], MixerT]:
    """A class decorator that lets `DecoderConfig.layer_types` name a `Mixer`."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(
            f"register_mixer: name is {name!r}, expected letters, digits and underscores, as in "
            '@nn.register_mixer("my_mixer")'
        )

    def register(kind: MixerT) -> MixerT:
        if not isinstance(kind, type) or not issubclass(kind, Mixer):
            raise ValueError(f"register_mixer: {kind!r} is given, expected a subclass of nn.Mixer")
        # A notebook's cell may define the same class again.
        if _path_of(taken := _registry.get(name, kind)) != _path_of(kind):
            raise ValueError(f"register_mixer: {name!r} is {_path_of(taken)}, expected a free name")
        if kind.Options is not None:
            _check_options(kind.Options)
        _registry[name] = kind
        return kind

    return register


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _check_options(options: type) -> None:
    if not dataclasses.is_dataclass(options):
        raise ValueError(f"register_mixer: {options.__qualname__} is expected to be a dataclass")
    for field in dataclasses.fields(options):
        if field.default is dataclasses.MISSING:
            raise ValueError(
                f"register_mixer: {options.__qualname__}.{field.name} has no default, expected one"
            )
    constraints_of(options)
