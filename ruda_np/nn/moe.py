"""A top-k mixture of SwiGLU experts (Shazeer et al., arXiv 1701.06538)."""

from collections.abc import Callable
from typing import Any

from ruda_np import ops
from ruda_np.autograd import Operand, Tensor, data_of
from ruda_np.backend import DTypeLike, HostArray, backend_of, to_host, work_dtype
from ruda_np.nn import init
from ruda_np.nn.balancing import Routing, balance_loss
from ruda_np.nn.linear import Linear
from ruda_np.nn.module import Module
from ruda_np.ops import checks as check


class _Experts(Module):
    def __init__(
        self, count: int, width: int, inner: int, init_std: float | None, **placement: Any
    ) -> None:
        def stacked(outputs: int, inputs: int) -> Tensor:
            if init_std is None:
                return init.uniform([count, outputs, inputs], inputs**-0.5, **placement)
            return init.normal([count, outputs, inputs], init_std, **placement)

        self.gate_up_proj = stacked(2 * inner, width)
        self.down_proj = stacked(width, inner)

    def forward(self, packed: Operand, offsets: HostArray) -> Tensor:
        inner = ops.silu_mul(ops.grouped_gemm_m(packed, self.gate_up_proj, offsets))
        return ops.grouped_gemm_m(inner, self.down_proj, offsets)

    def extra_repr(self) -> str:
        count, width, inner = self.down_proj.shape
        return f"{count} of {width} → {inner} → {width}"


class MoE(Module):
    """Each token goes through the `top_k` experts that a softmax router rates highest.

    Their results are weighted by the router's probabilities, which `renormalize` scales to a sum
    of 1. No token is dropped. A `shared_expert` sees every token, and is added through a sigmoid
    gate. Weights start as `Linear`'s do, and have the names of transformers' Qwen expert blocks.
    """

    _listener: Callable[[Routing], None] | None = None
    """A trainer's, which gets each call's routing, whatever a subclass makes of the result."""

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        top_k: int,
        *,
        renormalize: bool = True,
        shared_expert: Module | None = None,
        init_std: float | None = None,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        self.hidden_size = check.integer("MoE", "hidden_size", hidden_size)
        self.expert_size = check.integer("MoE", "expert_size", expert_size)
        self.num_experts = check.integer("MoE", "num_experts", num_experts)
        self.top_k = check.integer("MoE", "top_k", top_k)
        if top_k > num_experts:
            raise ValueError(f"MoE: top_k is {top_k}, expected at most num_experts, {num_experts}")
        self.renormalize = renormalize
        options: dict[str, Any] = {"init_std": init_std, "dtype": dtype, "device": device}
        self.gate = Linear(hidden_size, num_experts, bias=False, **options)
        self.gate.weight.role = "table"
        self.experts = _Experts(num_experts, hidden_size, expert_size, **options)
        self.shared_expert = shared_expert
        if shared_expert is not None:
            self.shared_expert_gate = Linear(hidden_size, 1, bias=False, **options)
            self.shared_expert_gate.weight.role = "table"

    def forward(
        self, x: Operand, *, return_balance_loss: bool = False, return_routing: bool = False
    ) -> Any:
        """[..., hidden_size] → the same shape.

        With `return_balance_loss` the result is a pair. Its second part is
        E·Σₑ (share of tokens sent to e)·(mean probability of e), which is `top_k` at even load.
        With `return_routing` it is the `Routing`, from which `balance_loss` forms that of a batch
        which comes in parts.
        """
        if return_balance_loss and return_routing:
            raise ValueError("MoE: return_balance_loss is given with return_routing, expected one")
        check.float_dtype("MoE", x=x)
        check.shape("MoE", "x", x, (..., self.hidden_size))
        tokens = ops.reshape(x, (x.size // self.hidden_size, self.hidden_size))
        # In half precision, close probabilities would round to ties.
        probs = ops.softmax(self.gate(tokens).to(work_dtype(x.dtype)))
        chosen = to_host(ops.top_k(data_of(probs), self.top_k).indices)
        weigh = ops.moe_route_weights if self.renormalize else ops.gather_last_dim
        weights = weigh(probs, chosen).to(x.dtype)

        plan = ops.moe_expert_plan(chosen, self.num_experts)
        packed = self.experts(ops.moe_gather(tokens, plan.packed_token, plan.inverse), plan.offsets)
        y = ops.moe_combine(packed, weights, plan.inverse, plan.packed_slot)
        if self.shared_expert is not None:
            y = y + ops.sigmoid(self.shared_expert_gate(tokens)) * self.shared_expert(tokens)
        y = ops.reshape(y, x.shape)
        if not (return_balance_loss or return_routing or self._listener):
            return y
        nothing = Tensor(backend_of(data_of(probs)).zeros((self.num_experts,), probs.dtype))
        routing = Routing(to_host(plan.counts), probs.sum(0) if x.size else nothing, self.top_k)
        if self._listener:
            self._listener(routing)
        if return_balance_loss:
            return y, balance_loss([routing])
        return (y, routing) if return_routing else y

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, renormalize={self.renormalize}"
