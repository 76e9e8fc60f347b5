"""What a GPU benchmark declares, and the common case of one op against its PyTorch form."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

import ruda_np as rn
from bench.compiling import compiled_if
from bench.gpu.arrays import normal, sample
from ruda_np.backend import BFLOAT16, Array, HostArray, get_backend, to_host

torch: Any = importlib.util.find_spec("torch") and importlib.import_module("torch")

FLA, FLA_MODULE = "flash-linear-attention", "fla.ops.gated_delta_rule"


class Work(NamedTuple):
    run: Callable[[], object]
    """What is timed."""

    results: Callable[[], list[HostArray]]
    """Samples that must agree with the other side's. It is called once, and first."""


Side = Callable[[], Work]


@dataclass(frozen=True)
class Row:
    name: str
    ours: Side
    peer: str
    forms: Mapping[str, Side]
    """The peer's forms. All are checked, and the fastest counts."""

    _: KW_ONLY
    needs: Sequence[str] = ("torch",)
    """The modules without which the peer cannot run."""

    fast_paths: Sequence[str] = ()
    """The modules without which the peer is slower than it could be."""

    tolerance: float = 0.03
    """Both sides round to bfloat16 several times, by 2⁻⁹. A wrong kernel is far outside this."""

    note: str = ""
    rehearsal: "Row | None" = None
    """A row that compiles the same kernels in less memory."""


@dataclass(frozen=True)
class Setting:
    small: bool
    """Tiny sizes and no torch.compile, which only shows that the code runs."""

    peer_device: str

    def tensor(self, array: Array) -> Any:
        """Our array as the peer's tensor, in memory of its own."""
        if array.dtype == BFLOAT16:
            return self.tensor(array.view(np.int16)).view(torch.bfloat16)
        if self.peer_device == "cpu" or isinstance(array, np.ndarray):
            return torch.tensor(to_host(array), device=self.peer_device)
        return torch.from_dlpack(array).clone()

    def eager_and_compiled(self, side: Callable[[bool], Work]) -> dict[str, Side]:
        forms = {"eager": False} if self.small else {"eager": False, "compiled": True}
        return {name: functools.partial(side, compiled) for name, compiled in forms.items()}


def normals(*shapes: Sequence[int]) -> Callable[[], list[Array]]:
    return lambda: [normal(shape, seed) for seed, shape in enumerate(shapes)]


@dataclass(frozen=True)
class Op:
    """A function of arrays that gives one array, which is also the cotangent unless it is 0-d."""

    setting: Setting
    name: str
    inputs: Callable[[], list[Array]]
    function: Callable[..., Any]
    _: KW_ONLY
    passes: Sequence[str] = ("forward", "forward and backward")
    constants: Callable[[], list[Array]] = list
    """Further arguments of the peer's function."""

    check_options: Mapping[str, Any] | None = None
    """Keywords for both sides' functions, when their results are compared."""

    def against_pytorch(self, peer: Callable[..., Any], **options: Any) -> Iterator[Row]:
        def forms(backward: bool) -> dict[str, Side]:
            return self.setting.eager_and_compiled(
                lambda compiled: self.peer_work(compiled_if(compiled, peer), backward)
            )

        return self.rows("PyTorch", forms, **options)

    def against(
        self, peer: str, functions: Mapping[str, Callable[..., Any]], **options: Any
    ) -> Iterator[Row]:
        def forms(backward: bool) -> dict[str, Side]:
            return {
                name: functools.partial(self.peer_work, function, backward)
                for name, function in functions.items()
            }

        return self.rows(peer, forms, **options)

    def rows(
        self, peer: str, forms: Callable[[bool], Mapping[str, Side]], **options: Any
    ) -> Iterator[Row]:
        for passes in self.passes:
            backward = passes != "forward"
            ours = functools.partial(self.our_work, backward)
            yield Row(f"{self.name}, {passes}", ours, peer, forms(backward), **options)

    def our_work(self, backward: bool) -> Work:
        arrays, one = self.inputs(), get_backend("cuda").asarray(np.float32(1))

        def run(**options: Any) -> list[Array]:
            if not backward:
                return [self.function(*arrays, **options)]
            output, pullback = rn.vjp(functools.partial(self.function, **options), *arrays)
            return [output, *pullback(output if output.ndim else one)]

        return self._work(run)

    def peer_work(self, function: Callable[..., Any], backward: bool) -> Work:
        leaves = [self.setting.tensor(x).requires_grad_(backward) for x in self.inputs()]
        constants = [self.setting.tensor(x) for x in self.constants()]

        def run(**options: Any) -> list[Any]:
            output = function(*leaves, *constants, **options)
            if not backward:
                return [output]
            cotangent = output.detach() if output.ndim else None
            return [output, *torch.autograd.grad(output, leaves, cotangent)]

        return self._work(run)

    def _work(self, run: Callable[..., list[Any]]) -> Work:
        return Work(run, lambda: [sample(x) for x in run(**self.check_options or {})])
