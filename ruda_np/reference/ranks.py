"""Check a sharded loss from real `torch.distributed` processes."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda_np.backend import HostArray, is_half
from ruda_np.ops import checks as check
from ruda_np.reference.frameworks import _import, as_host_array
from ruda_np.reference.rank_exchange import Exchange


def on_ranks(
    kernel: Callable[..., Any],
    group: Any = None,
    *,
    widths: Callable[[int], Sequence[int]] | None = None,
    timeout: float = 60.0,
) -> Callable[..., Any]:
    """A function of one rank's columns, as a sharded loss that `check` can run.

    Every rank of `group` calls this, and then the same `check`, and gets the same report. `kernel`
    has the op's signature, with this rank's tensor in place of each list, and gets `group` if it
    has such a parameter. It may call collectives in forward and in backward. It returns one plain
    tensor: its own columns, or a result that must have the same bits on all ranks.

    Each case's columns are cut anew for the ranks at hand, and the report numbers them by the
    case's own cut. If a failure is saved, run its script under the same launcher.

    widths: gives each rank's number of columns for a vocabulary size. By default they are equal.
        Columns past the vocabulary are padding. If `kernel` takes `vocabulary_size` they hold NaN,
        and must get no gradient. Otherwise they are classes of no probability and no mass.
    timeout: an exception fails its case on all ranks. But if it leaves some waiting in a collective
        for this many seconds, it ends the check instead, as `RanksOutOfStep`.
    """
    torch = _import("torch")
    if not torch.distributed.is_initialized():
        raise RuntimeError(
            "on_ranks: there is no process group; call torch.distributed.init_process_group first"
        )
    timeout = check.positive("on_ranks", "timeout", timeout)
    signature = inspect.signature(kernel)
    takes_size = "vocabulary_size" in signature.parameters
    group = torch.distributed.group.WORLD if group is None else group
    exchange = Exchange(torch, group, timeout)
    outer = _outer_signature(signature)

    @functools.wraps(kernel)
    def sharded(*args: Any, **kwargs: Any) -> Any:
        arguments = outer.bind(*args, **kwargs).arguments
        for name, parameter in outer.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= arguments.pop(name, {})
        size = arguments["vocabulary_size"] if takes_size else arguments.pop("vocabulary_size")
        if "group" in signature.parameters:
            arguments["group"] = group
        cut = _checked_widths(widths, size, exchange.size)
        return _Call(torch, exchange, kernel, arguments, size, cut, takes_size).run()

    sharded.__signature__ = outer  # type: ignore[attr-defined]
    return sharded


def _outer_signature(kernel: inspect.Signature) -> inspect.Signature:
    """The kernel's, so that `check` sees which options it takes: with the size, and no group."""
    kinds = inspect.Parameter
    parameters = [p for name, p in kernel.parameters.items() if name != "group"]
    if any(p.kind in (kinds.POSITIONAL_ONLY, kinds.VAR_POSITIONAL) for p in parameters):
        raise ValueError(f"on_ranks: kernel takes {kernel}, expected parameters that have names")
    if "vocabulary_size" not in kernel.parameters:
        parameters.append(kinds("vocabulary_size", kinds.KEYWORD_ONLY))
    return inspect.Signature(sorted(parameters, key=lambda p: p.kind))


def _checked_widths(
    widths: Callable[[int], Sequence[int]] | None, size: int, ranks: int
) -> list[int]:
    cut = [-(-size // ranks)] * ranks if widths is None else list(widths(size))
    if len(cut) != ranks or min(cut) < 0 or sum(cut) < size:
        raise ValueError(
            f"on_ranks: widths({size}) is {cut}, expected {ranks} widths that add up to at least "
            f"{size}"
        )
    return cut


@dataclass
class _Call:
    """One call on whole arrays, which every rank has. Each runs its own columns, and all gather."""

    torch: Any
    exchange: Exchange
    kernel: Callable[..., Any]
    arguments: Mapping[str, Any]
    size: int
    widths: list[int]
    takes_size: bool

    def run(self) -> Any:
        torch = self.torch
        lists = {name: x for name, x in self.arguments.items() if isinstance(x, list)}
        if not lists:
            raise ValueError("on_ranks: no argument is a list of columns, expected a sharded op")
        is_padded = sum(self.widths) > self.size
        if is_padded and not self.takes_size and self.arguments.get("label_smoothing"):
            raise NotImplementedError("smoothing over padding needs vocabulary_size")
        wholes = {name: torch.cat(parts, -1)[..., : self.size] for name, parts in lists.items()}
        self._names, first = list(wholes), next(iter(lists.values()))
        self._rank_of_columns = first[0].ndim
        result = _across_ranks(torch).apply(self, *wholes.values())
        if result.ndim != self._rank_of_columns:
            return result
        given = [part.shape[-1] for part in first]
        padding = self._padding_of(result, sum(given) - self.size)
        return list(torch.cat([result, padding], -1).split(given, -1))

    def forward(self, wholes: Sequence[Any], needs_grad: Sequence[bool]) -> Any:
        self._leaves = {
            name: self._own_columns(whole, self._filler(name, whole)).requires_grad_(needed)
            for name, whole, needed in zip(self._names, wholes, needs_grad, strict=True)
        }
        results = [each["output"] for each in self.exchange.outcomes(self._own_forward)]
        if results[0].ndim != self._rank_of_columns:
            _check_replicas(results)
            return self._like(results[0], self._output)
        joined = self._like(self._joined("a result", results), self._output)
        padding = joined[..., self.size :]
        if self.takes_size and not padding.equal(self._padding_of(joined, padding.shape[-1])):
            raise ValueError("the result's padding is not −∞, or 0 in an invisible row")
        return joined[..., : self.size].clone()

    def backward(self, cotangent: Any) -> list[Any]:
        if cotangent.ndim == self._rank_of_columns:
            cotangent = self._own_columns(cotangent, 0.0)
        everyone = self.exchange.outcomes(lambda: self._own_backward(cotangent.clone()))
        gradients = dict.fromkeys(self._leaves)
        for name in everyone[0]:
            joined = self._joined(f"a gradient of {name}", [each[name] for each in everyone])
            if self.takes_size and joined[..., self.size :].any():
                raise ValueError(f"the gradient of {name} is not 0 in its padding")
            gradients[name] = self._like(joined[..., : self.size], self._leaves[name])
        return list(gradients.values())

    def _own_forward(self) -> dict[str, HostArray]:
        # The kernel gets copies: a change on one rank alone would part the ranks' reports.
        self._given = {**self.arguments, **self._leaves}
        with self.torch.enable_grad():
            self._copies = {
                name: x.clone() for name, x in self._given.items() if self.torch.is_tensor(x)
            }
            self._output = self.kernel(**{**self._given, **self._copies})
        if type(self._output) is not self.torch.Tensor:
            raise TypeError(
                f"the kernel gave a {type(self._output).__name__}, expected one plain tensor; of a "
                "DTensor, return .to_local()"
            )
        self._check_unchanged()
        return {"output": _for_travel(self._output)}

    def _own_backward(self, cotangent: Any) -> dict[str, HostArray]:
        leaves = {name: leaf for name, leaf in self._leaves.items() if leaf.requires_grad}
        gradients = self.torch.autograd.grad(
            self._output, list(leaves.values()), cotangent, materialize_grads=True
        )
        self._check_unchanged()
        return dict(zip(leaves, map(_for_travel, gradients), strict=True))

    def _check_unchanged(self) -> None:
        for name, copy in self._copies.items():
            before = _for_travel(self._given[name])
            if not np.array_equal(_for_travel(copy), before, equal_nan=True):
                raise ValueError(f"the kernel changed {name}; if it may, hand it a clone")

    def _filler(self, name: str, whole: Any) -> float:
        if self.takes_size:
            return math.nan
        is_log = name == self._names[0] or (
            name == self._names[1] and self.arguments.get("log_target", False)
        )
        # It is finite, so that its product with a mass of 0 is 0.
        return self.torch.finfo(whole.dtype).min / 4 if is_log else 0.0

    def _own_columns(self, whole: Any, filler: float) -> Any:
        padded = self.torch.nn.functional.pad(
            whole.detach(), (0, sum(self.widths) - self.size), value=filler
        )
        return padded.split(self.widths, -1)[self.exchange.rank].contiguous()

    def _padding_of(self, result: Any, width: int) -> Any:
        padding = result.new_full((*result.shape[:-1], width), -math.inf)
        visible = self.arguments.get("visible")
        return padding if visible is None else padding.where(visible[..., None], 0.0)

    def _joined(self, what: str, parts: Sequence[HostArray]) -> HostArray:
        for rank, (part, width) in enumerate(zip(parts, self.widths, strict=True)):
            if part.shape != (expected := (*parts[0].shape[:-1], width)):
                raise ValueError(
                    f"rank {rank} gave {what} of shape {[*part.shape]}, expected {[*expected]}"
                )
        return np.concatenate(parts, -1)

    def _like(self, array: HostArray, tensor: Any) -> Any:
        return self.torch.tensor(array, dtype=tensor.dtype, device=tensor.device)


@functools.cache
def _across_ranks(torch: Any) -> Any:
    class AcrossRanks(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, call: _Call, *wholes: Any) -> Any:
            context.call = call
            return call.forward(wholes, context.needs_input_grad[1:])

        @staticmethod
        def backward(context: Any, cotangent: Any) -> tuple[Any, ...]:
            return None, *context.call.backward(cotangent)

    return AcrossRanks


def _for_travel(tensor: Any) -> HostArray:
    """NumPy's files have no bfloat16."""
    array = as_host_array(tensor)
    return array.astype(np.float32) if is_half(array.dtype) else array


def _check_replicas(results: Sequence[HostArray]) -> None:
    first = results[0]
    for rank, result in enumerate(results):
        if result.shape != first.shape:
            raise ValueError(
                f"rank {rank} gave shape {list(result.shape)}, and rank 0 {list(first.shape)}"
            )
        differs = (result != first) & ~(np.isnan(result) & np.isnan(first))
        if differs.any():
            index = tuple(np.argwhere(differs)[0].tolist())
            raise ValueError(
                f"the ranks' results differ: at {list(index)}, rank {rank} gave {result[index]} "
                f"and rank 0 gave {first[index]}"
            )
