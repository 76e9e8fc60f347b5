"""Move arrays into and out of the framework under test, and use its autograd."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from ruda_np.autograd import GradientWarning, Tensor, trees
from ruda_np.backend import FLOAT32, DType, HostArray, as_float_dtype, backend_for, to_host
from ruda_np.reference import evaluation

Arrays: TypeAlias = Mapping[str, Any]
Function: TypeAlias = Callable[[Arrays], Arrays]
Pullback: TypeAlias = Callable[[Arrays], Arrays]
Change: TypeAlias = Callable[[HostArray], HostArray] | None


class Framework:
    """NumPy, or CuPy. They have no autograd."""

    has_autograd = False
    has_mutable_arrays = True

    def __init__(self, device: str | None) -> None:
        self._backend = backend_for(device or "cpu")

    def context(self, dtype: DType) -> AbstractContextManager[Any]:
        return nullcontext()

    def changeable(self, array: Any) -> Any:
        """An input of `vjp`, in a form that may be changed in place."""
        return array

    def formula_context(self, dtype: DType) -> AbstractContextManager[Any]:
        return self.context(dtype)

    def array(self, host: HostArray) -> Any:
        return self._backend.asarray(host.copy())

    def vjp(
        self, function: Function, inputs: Arrays, change_saved: Change = None
    ) -> tuple[Arrays, Pullback]:
        """The results by name, and the function from their cotangents to the inputs' gradients.

        `change_saved` is applied to what is kept for the backward pass, if the framework shows it.
        """
        return function(inputs), lambda _: {}


class RecordedNumPy(Framework):
    """For formulas: our own tape records NumPy's functions."""

    has_autograd = True

    def vjp(
        self, function: Function, inputs: Arrays, change_saved: Change = None
    ) -> tuple[Arrays, Pullback]:
        def positional(*arrays: Any) -> Arrays:
            return function(dict(zip(inputs, arrays, strict=True)))

        with warnings.catch_warnings():
            warnings.simplefilter("error", GradientWarning)
            try:
                outputs, pullback, nodes = evaluation.vjp_with_nodes(positional, *inputs.values())
            except GradientWarning as warning:
                raise ValueError(
                    f"the formula has no gradient: {warning}. Or write it in another framework, "
                    "and name that with formula_framework="
                ) from None
        if change_saved:
            evaluation.change_saved(nodes, change_saved)
        return outputs, lambda cotangents: dict(zip(inputs, pullback(cotangents), strict=True))


class _Torch(Framework):
    has_autograd = True

    def __init__(self, device: str | None) -> None:
        self._torch, self._device = _import("torch"), device or "cpu"

    def context(self, dtype: DType) -> AbstractContextManager[Any]:
        return self._torch.enable_grad()

    def changeable(self, array: Any) -> Any:
        return array.clone()

    @contextmanager
    def formula_context(self, dtype: DType) -> Iterator[None]:
        """Formulas say `.float()` to gain precision, which in float64 would lose it."""
        torch, default = self._torch, self._torch.get_default_dtype()
        wider = {id(torch.float32): torch.float64, id(torch.Tensor.float): torch.Tensor.double}

        def widened(_: str, x: Any) -> Any:
            is_narrow = isinstance(x, torch.Tensor) and x.dtype == torch.float32  # as a weight is
            return x.double() if is_narrow else wider.get(id(x), x)

        widen = functools.partial(trees.map_leaves, widened)

        class Widening(torch.overrides.TorchFunctionMode):  # type: ignore[misc,name-defined]
            def __torch_function__(
                self, call: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                return widen(call)(*widen(args), **widen(kwargs or {}))

        with self.context(dtype), ExitStack() as stack:
            if dtype == np.float64:
                stack.callback(torch.set_default_dtype, default)
                torch.set_default_dtype(torch.float64)
                stack.enter_context(Widening())
            yield

    def array(self, host: HostArray) -> Any:
        return self._torch.from_dlpack(Tensor(host.copy())).to(self._device, copy=True)

    def vjp(
        self, function: Function, inputs: Arrays, change_saved: Change = None
    ) -> tuple[Arrays, Pullback]:
        leaves = {name: array.requires_grad_() for name, array in inputs.items()}

        def pack(tensor: Any) -> Any:
            if change_saved and tensor.is_floating_point():
                return self.array(change_saved(as_host_array(tensor)))
            return tensor.detach()

        hooks = self._torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
        with hooks if change_saved else nullcontext():
            outputs = function(leaves)

        def pullback(cotangents: Arrays) -> Arrays:
            names = [name for name in cotangents if getattr(outputs[name], "requires_grad", False)]
            self._torch.autograd.backward(
                [outputs[name] for name in names],
                [cotangents[name].to(outputs[name]) for name in names],
            )
            return {
                name: self._torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
                for name, leaf in leaves.items()
            }

        return outputs, pullback


class _Jax(Framework):
    has_autograd = True
    has_mutable_arrays = False

    def __init__(self, device: str | None) -> None:
        self._jax = _import("jax")
        self._device = self._jax.devices(device)[0]

    def context(self, dtype: DType) -> AbstractContextManager[Any]:
        # Without this switch JAX turns float64 into float32 as it takes an array in.
        return self._jax.enable_x64(True) if dtype == np.float64 else nullcontext()

    def array(self, host: HostArray) -> Any:
        return self._jax.device_put(host, self._device)

    def vjp(
        self, function: Function, inputs: Arrays, change_saved: Change = None
    ) -> tuple[Arrays, Pullback]:
        jnp = self._jax.numpy

        def floats_and_all(arrays: Arrays) -> tuple[Arrays, Arrays]:
            outputs = function(arrays)
            is_float = {name: jnp.issubdtype(y.dtype, jnp.floating) for name, y in outputs.items()}
            return {name: y for name, y in outputs.items() if is_float[name]}, outputs

        floats, transpose, outputs = self._jax.vjp(floats_and_all, dict(inputs), has_aux=True)
        if change_saved:
            transpose = self._jax.tree.map(
                lambda x: self.array(change_saved(np.asarray(x))), transpose
            )

        def pullback(cotangents: Arrays) -> Arrays:
            return transpose(
                {
                    name: cotangents[name].astype(y.dtype)
                    if name in cotangents
                    else jnp.zeros_like(y)
                    for name, y in floats.items()
                }
            )[0]

        return outputs, pullback


class _Mlx(Framework):
    has_autograd = True

    def __init__(self, device: str | None) -> None:
        self._mx = mx = _import("mlx.core")
        if device not in (None, "cpu", "gpu"):
            raise ValueError(f"device is {device!r}, expected 'cpu' or 'gpu' for MLX")
        self._device = getattr(mx, device) if device else mx.default_device()

    def context(self, dtype: DType) -> AbstractContextManager[Any]:
        return self._mx.stream(self._mx.cpu if dtype == np.float64 else self._device)

    def array(self, host: HostArray) -> Any:
        dtype = getattr(self._mx, "bool_" if host.dtype == bool else host.dtype.name)
        return self._mx.array(host.astype(FLOAT32) if dtype == self._mx.bfloat16 else host, dtype)

    def vjp(
        self, function: Function, inputs: Arrays, change_saved: Change = None
    ) -> tuple[Arrays, Pullback]:
        outputs = function(inputs)

        # MLX has no pullback to keep, so this runs the forward pass again.
        def pullback(cotangents: Arrays) -> Arrays:
            def listed(*arrays: Any) -> list[Any]:
                results = function(dict(zip(inputs, arrays, strict=True)))
                return [results[name] for name in cotangents]

            seeds = [seed.astype(outputs[name].dtype) for name, seed in cotangents.items()]
            _, gradients = self._mx.vjp(listed, list(inputs.values()), seeds)
            return dict(zip(inputs, gradients, strict=True))

        return outputs, pullback


def get_framework(name: str, device: str | None = None) -> Framework:
    match name:
        case "numpy":
            return Framework("cpu")
        case "cupy":
            return Framework("cuda")
        case "torch":
            return _Torch(device)
        case "jax":
            return _Jax(device)
        case "mlx":
            return _Mlx(device)
    raise ValueError(f"framework is {name!r}, expected 'numpy', 'cupy', 'torch', 'jax' or 'mlx'")


def is_tf32(dtype: Any) -> bool:
    return isinstance(dtype, str) and dtype == "tf32"


def storage_dtype(dtype: Any) -> DType:
    """A float dtype of any framework, or its name. TF32 is stored as float32."""
    if is_tf32(dtype):
        return FLOAT32
    is_foreign = type(dtype).__module__ in ("torch", "mlx.core")
    return as_float_dtype(str(dtype).rpartition(".")[2] if is_foreign else dtype)


def as_host_array(value: Any) -> HostArray:
    """A copy of an array of any framework, on any device. Every rank must read a DTensor."""
    torch, mx = sys.modules.get("torch"), sys.modules.get("mlx.core")
    if torch and isinstance(value, torch.Tensor):
        return to_host(_plain_tensor(torch, value).cpu().contiguous()).copy()
    if mx and isinstance(value, mx.array):
        if value.dtype == mx.bfloat16:  # which Python's buffers cannot describe
            return np.array(value.astype(mx.float32)).astype(as_float_dtype("bfloat16"))
        return np.array(value)
    if hasattr(value, "block_until_ready"):  # JAX
        return np.array(value)
    return to_host(value.data if isinstance(value, Tensor) else value).copy()


def _plain_tensor(torch: Any, tensor: Any) -> Any:
    """A subclass may keep its values anywhere, and its own memory then holds garbage."""
    if distributed := sys.modules.get("torch.distributed.tensor"):
        if isinstance(tensor, distributed.DTensor):
            tensor = tensor.detach().full_tensor()
        if isinstance(tensor, torch.distributed._functional_collectives.AsyncCollectiveTensor):
            tensor = tensor.wait()
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise TypeError(
            f"found a {type(tensor).__name__}, expected a plain torch.Tensor or a DTensor; "
            "convert it first, as by .dequantize() or .as_subclass(torch.Tensor)"
        )
    return tensor.detach()


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"framework is {name!r}, which fails to import: {error}") from error
