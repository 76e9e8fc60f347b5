"""Low-rank adapters for linear layers: LoRA (Hu et al., arXiv 2106.09685).

The scale of `rslora` is Kalajdzievski's (arXiv 2312.03732).
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from ruda_np import ops
from ruda_np.autograd import Operand, Parameter, Tensor
from ruda_np.backend import DTypeLike, backend_for, work_dtype
from ruda_np.backend.lookup import exact_if_possible
from ruda_np.common.checks import kind_of
from ruda_np.nn import init
from ruda_np.nn.linear import Linear
from ruda_np.nn.module import Module
from ruda_np.nn.plain import Dropout
from ruda_np.ops import checks as check

_ModuleT = TypeVar("_ModuleT", bound=Module)


class LoRALinear(Module):
    """y = base(x) + scale · dropout(x) · lora_a [in, rank] · lora_b [rank, out].

    It takes over the base's `weight` and `bias`, under the same names, and freezes them. The scale
    is alpha / rank, or alpha / √rank with `rslora`. lora_b starts at zero, so the layer starts
    equal to its base. The adapter has the base's dtype, unless `dtype` names another, and the
    role of the base's weight.
    """

    def __init__(
        self,
        base: Linear,
        rank: int,
        alpha: float,
        *,
        dropout: float = 0.0,
        rslora: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        if not isinstance(base, Linear):
            raise ValueError(f"LoRALinear: base is a {kind_of(base)}, expected a Linear")
        _require_whole("LoRALinear", base.weight, "attach adapters before dividing the model")
        self.rank = check.integer("LoRALinear", "rank", rank)
        self.alpha = check.finite("LoRALinear", "alpha", alpha)
        self.rslora = rslora
        self.dropout = Dropout(check.drop_rate("LoRALinear", "dropout", dropout))
        self.in_features, self.out_features = base.in_features, base.out_features
        self.layout = base.layout
        self.weight, self.bias = base.weight, base.bias
        dtype, device = base.weight.dtype if dtype is None else dtype, base.weight.device
        bound = self.in_features**-0.5
        self.lora_a = init.uniform((self.in_features, rank), bound, dtype=dtype, device=device)
        self.lora_b = init.constant((rank, self.out_features), 0.0, dtype=dtype, device=device)
        self.lora_a.role = self.lora_b.role = base.weight.role
        base.requires_grad_(False)
        self.train(base.training)

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    def forward(self, x: Operand) -> Tensor:
        y = ops.linear(x, self.weight, self.bias, layout=self.layout)
        update = self.dropout(ops.cast(x, self.lora_a.dtype))
        for factor in (self.lora_a, self.lora_b):
            update = ops.linear(ops.cast(update, factor.dtype), factor, layout="in_out")
        return y + ops.cast(update * self.scale, y.dtype)

    def merged(self) -> Linear:
        """A frozen Linear with the same bias, and a new weight that has the adapter added in."""
        _require_whole("merged", self.weight, "merge an undivided copy of the model")
        backend = exact_if_possible(backend_for(self.weight.device))
        factors = self.weight, self.lora_a, self.lora_b
        dtype = work_dtype(*(factor.dtype for factor in factors))
        weight, a, b = (backend.cast(factor.data, dtype) for factor in factors)
        update = backend.matmul(a, b) if self.layout == "in_out" else backend.matmul(b.T, a.T)
        # Not through the constructor, which would use up a seed for a weight that is never drawn.
        layer = Linear.__new__(Linear)
        layer.in_features, layer.out_features = self.in_features, self.out_features
        layer.layout = self.layout
        merged = backend.cast(weight + self.scale * update, self.weight.dtype)
        layer.weight = Parameter(merged, role=self.weight.role)
        layer.bias = self.bias
        return layer.requires_grad_(False).train(self.training)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, rank={self.rank}, alpha={self.alpha}"


def attach_lora(
    model: Module,
    targets: str | Iterable[str],
    rank: int,
    alpha: float,
    *,
    dropout: float = 0.0,
    rslora: bool = False,
    dtype: DTypeLike | None = None,
) -> list[str]:
    """Replace the named Linears by LoRALinears, freeze all but adapters, and list the paths.

    A target matches a layer's dotted path or the end of it, as "q_proj" and "0.mlp.up_proj" do.
    """
    targets = [targets] if isinstance(targets, str) else list(targets)
    linears = {path: layer for path, _, layer in _sites(model) if isinstance(layer, Linear)}

    def matches(path: str, target: str) -> bool:
        return f".{path}".endswith(f".{target}")

    unmatched = [t for t in targets if not any(matches(path, t) for path in linears)]
    if unmatched or not targets:
        names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in linears))
        raise ValueError(
            f"attach_lora: no Linear matches {unmatched}; the model's Linears are named [{names}]"
        )
    chosen = {
        id(layer): layer for path, layer in linears.items() for t in targets if matches(path, t)
    }
    adapted = {
        key: LoRALinear(layer, rank, alpha, dropout=dropout, rslora=rslora, dtype=dtype)
        for key, layer in chosen.items()
    }
    paths = _replace(model, adapted)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not (isinstance(module, LoRALinear) and name.startswith("lora_")):
                parameter.requires_grad = False
    return paths


def merge_lora(model: _ModuleT) -> _ModuleT:
    """Replace each LoRALinear inside the model by its merged Linear, and return the model."""
    adapted = (module for module in model.modules() if isinstance(module, LoRALinear))
    _replace(model, {id(layer): layer.merged() for layer in adapted})
    return model


def _sites(model: Module) -> Iterator[tuple[str, Module, Module]]:
    """Every submodule's path, its parent and itself."""
    for path, parent in model.named_modules(remove_duplicate=False):
        for name, child in parent.named_children():
            yield f"{path}.{name}" if path else name, parent, child


def _replace(model: Module, replacements: Mapping[int, Module]) -> list[str]:
    sites = [site for site in _sites(model) if id(site[2]) in replacements]
    for path, parent, layer in sites:
        setattr(parent, path.rpartition(".")[2], replacements[id(layer)])
    for name, parameter in model.named_parameters():
        parameter.name = name
    return [path for path, _, _ in sites]


def _require_whole(caller: str, weight: Parameter, way_out: str) -> None:
    if weight.placement is not None:
        raise ValueError(f"{caller}: {weight._describe()} is divided among ranks; {way_out}")
