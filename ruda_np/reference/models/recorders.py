"""Make a trace of a model in PyTorch, JAX, MLX or any other Python code."""

import functools
import importlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import HostArray
from ruda_np.common import checks
from ruda_np.reference.frameworks import as_host_array, is_tf32, storage_dtype
from ruda_np.reference.models.arguments import (
    count_floats,
    on_host,
    with_first_float,
    with_first_input,
)
from ruda_np.reference.models.traces import INPUT, OUTPUT, STEPS, Point, Trace
from ruda_np.reference.models.tracing import set_gradients_aside


class Recorder:
    """Keeps the tensors of one pass, or of one decoding, under our modules' names.

    This class takes any arrays and sees no gradients of them. The model itself is named "".
    """

    def __init__(self) -> None:
        self._values: dict[Point, HostArray] = {}
        self._calls: Counter[tuple[str, str]] = Counter()
        self._awaited: list[Point] = []
        self._in_backward = False

    def input(self, module: str, x: Any) -> Any:
        """Keep what a module is handed. Go on with the result, which equals x."""
        return self._tap(module, INPUT, x)

    def output(self, module: str, y: Any) -> Any:
        """Keep what a module returns. Go on with the result, which equals y."""
        return self._tap(module, OUTPUT, y)

    def gradients(self, by_parameter: Any) -> None:
        """Keep the parameters' gradients, from dicts and lists whose keys make their names."""
        for path, gradient in trees.arrays(by_parameter).items():
            self._values[Point.of_parameter(path)] = as_host_array(gradient)

    def trace(
        self, *inputs: Any, steps: Sequence[int] | None = None, dtype: Any = None, **keywords: Any
    ) -> Trace:
        """What was kept. The arguments are those with which our model should give the same.

        After decoding they hold all the tokens that were fed, and `steps` has how many each call
        took. `dtype` is what the model computed in, if that is narrower than its tensors.
        """
        values = dict(self._values)
        # A gradient that never came, as behind a stray detach, is 0 and must be compared.
        for point in self._awaited if self._in_backward else ():
            if point.gradient not in values:
                values[point.gradient] = np.zeros_like(values[point])
        dtype = "float16" if is_tf32(dtype) else dtype  # which keeps as many bits
        name = None if dtype is None else storage_dtype(dtype).name
        steps = STEPS("trace", "steps", steps)
        return Trace(values, on_host(inputs), on_host(keywords), steps, name)

    def _tap(self, module: str, what: str, value: Any) -> Any:
        self._keep(module, what, value)
        return value

    def _keep(self, module: str, what: str, value: Any) -> Point | None:
        """None in the backward pass, where a call only recomputes what has been kept."""
        if self._in_backward:
            return None
        point = Point(module, what, self._calls[module, what])
        self._calls[module, what] += 1
        self._values[point] = as_host_array(value)
        return point

    def _keep_gradient(self, point: Point | None, gradient: Any) -> None:
        self._in_backward = True
        if point is not None and gradient is not None:
            self._values[point.gradient] = as_host_array(gradient)


class TorchRecorder(Recorder):
    """Records every module of a PyTorch model inside a `with` block, and any backward pass there.

    The gradients that the parameters had before the block are put back after it.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not isinstance(model, importlib.import_module("torch").nn.Module):
            raise ValueError(
                f"the port is a {checks.kind_of(model)}, expected a torch.nn.Module; for other "
                "stacks give compare_trace the trace of their recorder"
            )
        self._model, self._undo = model, ExitStack()
        self._handed: dict[str, tuple[Any, Any, int]] = {}
        """For each running module: the caller's tensor, the module's copy, and its version."""

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            set_gradients_aside(self._model, undo)
            for name, module in self._model.named_modules():
                before = functools.partial(self._before, name)
                undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                after = functools.partial(self._after, name)
                undo.enter_context(module.register_forward_hook(after))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._undo:
            if self._in_backward and failure is None:
                self._keep_parameter_gradients()

    def _keep_parameter_gradients(self) -> None:
        for path, parameter in self._model.named_parameters():
            if parameter.grad is not None:
                self.gradients({path: parameter.grad})
            elif parameter.requires_grad:
                self.gradients({path: np.zeros(parameter.shape, storage_dtype(parameter.dtype))})

    def _before(self, name: str, _: Any, args: Any, kwargs: Any) -> Any:
        def hand(x: Any) -> Any:
            if (own := self.input(name, x)) is not x:
                self._handed[name] = x, own, own._version
            return own

        return with_first_input(args, kwargs, hand)

    def _after(self, name: str, _: Any, __: Any, result: Any) -> Any:
        if self._in_backward and not name:
            raise ValueError(
                "the model ran again after its backward pass, expected one pass; record each "
                "with a recorder of its own"
            )
        if name in self._handed:
            x, own, version = self._handed.pop(name)
            if own._version != version:
                x.copy_(own)  # Unrecorded, the module would have overwritten its caller's tensor.
        # A router returns its logits, and weights made from them, through which the gradient comes.
        copies = not name or count_floats(result) == 1
        return with_first_float(result, lambda y: self._tap(name, OUTPUT, y, copies))

    def _tap(self, module: str, what: str, value: Any, copies: bool = True) -> Any:
        point = self._keep(module, what, value)
        if point is None or not value.requires_grad:
            return value
        own = value.clone() if copies else value  # A copy's gradient is that of this use alone.
        if own.requires_grad:
            own.register_hook(functools.partial(self._keep_gradient, point))
            self._awaited.append(point)
        return own


class JaxRecorder(Recorder):
    """Its `input` and `output` work under `jit`, `grad`, `checkpoint` and `scan`.

    In a scan over layers, pass the layer's number as `index`. It fills the {} in the name.
    """

    def __init__(self) -> None:
        super().__init__()
        self._jax = importlib.import_module("jax")

    def input(self, module: str, x: Any, index: Any = None) -> Any:
        return self._tap(module, INPUT, x, index)

    def output(self, module: str, y: Any, index: Any = None) -> Any:
        return self._tap(module, OUTPUT, y, index)

    def trace(self, *inputs: Any, **options: Any) -> Trace:
        self._jax.effects_barrier()
        return super().trace(*inputs, **options)

    def _tap(self, module: str, what: str, value: Any, index: Any = None) -> Any:
        # Calls are counted as they run, since compiled code runs many times for one tracing.
        on_host = functools.partial(self._jax.debug.callback, ordered=True)
        pending: dict[str, list[Point]] = defaultdict(list)

        def name(index: Any) -> str:
            return module if index is None else module.format(int(index))

        def keep(awaits: bool, x: Any, index: Any) -> None:
            if point := self._keep(name(index), what, x):
                pending[point.module].append(point)
                self._awaited += [point] * awaits

        def keep_gradient(gradient: Any, index: Any) -> None:
            calls = pending[name(index)]
            self._keep_gradient(calls.pop() if calls else None, gradient)

        def plain(x: Any, index: Any) -> Any:
            on_host(functools.partial(keep, False), x, index)
            return x

        def forward(x: Any, index: Any) -> Any:
            on_host(functools.partial(keep, True), x, index)
            return x, index

        def backward(index: Any, gradient: Any) -> Any:
            on_host(keep_gradient, gradient, index)
            return gradient, None

        identity = self._jax.custom_vjp(plain)
        identity.defvjp(forward, backward)
        return identity(value, index)


class MlxRecorder(Recorder):
    """Records every module of an MLX model inside a `with` block, under `grad` but not `compile`.

    Functional code needs no model and no block: it calls `input` and `output`.
    """

    def __init__(self, model: Any = None) -> None:
        super().__init__()
        self._mx = importlib.import_module("mlx.core")
        self._model, self._undo = model, ExitStack()

    def __enter__(self) -> Self:
        modules = self._model.named_modules() if self._model is not None else []
        # MLX lists modules from the last to the first, so a shared one keeps its first name.
        for name, module in {id(module): (name, module) for name, module in modules}.values():
            if callable(module):
                # MLX has no hooks, and Python looks for `__call__` on the class.
                set_class: Callable[[type], None] = functools.partial(
                    object.__setattr__, module, "__class__"
                )
                self._undo.callback(set_class, type(module))
                set_class(self._recording(name, type(module)))
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _recording(self, name: str, kind: Any) -> type:
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = with_first_input(args, kwargs, functools.partial(self.input, name))
            result = kind.__call__(module, *args, **kwargs)
            return with_first_float(result, functools.partial(self.output, name))

        return type(kind.__name__, (kind,), {"__call__": call})

    def _tap(self, module: str, what: str, value: Any) -> Any:
        point = self._keep(module, what, value)

        def backward(_: Any, gradient: Any, __: Any) -> Any:
            self._keep_gradient(point, gradient)
            return gradient

        identity = self._mx.custom_function(lambda x: x)
        identity.vjp(backward)
        return identity(value)
