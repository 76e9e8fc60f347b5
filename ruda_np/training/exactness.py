"""What an exact run promises, and what it must keep as it was to go on."""

from collections.abc import Sequence

import numpy as np

from ruda_np import __version__, nn, optim
from ruda_np.backend import BFLOAT16, backend_for, exact_mode, host_backend, is_float
from ruda_np.backend.lookup import require_exact_form
from ruda_np.checkpoint.run_state import ExactTerms
from ruda_np.comm import Mesh, placement_of
from ruda_np.distributed.fsdp.unshard import unsharded_parameters
from ruda_np.models import Decoder
from ruda_np.training.preparation import require_agreement

_DEFAULT_MICRO_BATCHES = 4


def micro_batch_size(batch_size: int, given: int | None) -> int:
    return min(given or -(-batch_size // _DEFAULT_MICRO_BATCHES), batch_size)


def terms_of(
    models: Sequence[nn.Module], optimizer: optim.Optimizer, mesh: Mesh, rows: int
) -> ExactTerms:
    """All ranks call this. It refuses a run that cannot be exact."""
    parameters = [parameter for model in models for parameter in model.parameters()]
    with mesh.world.shared_errors(), exact_mode():
        for device in {parameter.device for parameter in parameters}:
            require_exact_form(backend_for(device))
        if not all(placement_of(parameter)._is_flat for parameter in optimizer.parameters):
            raise ValueError(
                "Trainer: an exact run needs a sharded model, in one process too; pass a function "
                "that builds the optimizer, such as `lambda model: optim.AdamW(model.parameters())`"
            )
        dtypes = {parameter.dtype for parameter in parameters}
        dtypes |= {unsharded_parameters[id(parameter)].dtype for parameter in optimizer.parameters}
        if any(group.get("ns_dtype") == "bfloat16" for group in optimizer.param_groups):
            dtypes.add(BFLOAT16)
        processors = host_backend().same_bits_on(dtypes)
    # NumPy draws the first weights and orders the batches.
    version = f"ruda-np {__version__} on NumPy {np.__version__}"
    require_agreement({"the kind of processor": processors, "the version": version}, mesh.world)
    return ExactTerms(rows, mesh.tensor.size, version, processors, mesh.context.size)


def require_same_terms(now: ExactTerms | None, earlier: ExactTerms | None) -> None:
    """An ordinary run may go on as an exact one, but an exact run stays what it is."""
    if earlier is None:
        return
    if now is None:
        raise ValueError("the run to resume is exact; keep `exact`, or start a new run")
    for name in ("micro_batch_size", "tensor_parallel", "context_parallel"):
        if getattr(now, name) != getattr(earlier, name):
            raise ValueError(
                f"`{name}` is {getattr(now, name)}, but the exact run to resume has "
                f"{getattr(earlier, name)}, which decides its bits; use that, or start a new run"
            )


def promise(
    terms: ExactTerms, earlier: ExactTerms | None, model: nn.Module, mesh: Mesh, batch_size: int
) -> str:
    """The banner's lines."""
    rows, split = terms.micro_batch_size, terms.tensor_parallel * terms.context_parallel
    sizes = f"a tensor-parallel size of {terms.tensor_parallel}"
    if terms.context_parallel > 1:
        sizes += f" and a context-parallel size of {terms.context_parallel}"
    count = -(-batch_size // rows)
    idle = max(mesh.batch.size - count, 0) * split
    size = "up to " * bool(batch_size % rows) + _many(rows, "row")
    busy = f"{_many(count * split, 'rank')} busy" + f" ({idle} here will idle)" * bool(idle)
    lines = [
        f"{_many(count, 'micro-batch', 'es')} of {size}, enough to keep {busy}",
        f"the same bits on any ranks and threads, with {terms.version},",
        f"at {sizes}, on {terms.processors}",
    ]
    if not isinstance(model, Decoder):
        lines[-1] += ", if the model keeps to the decoders' ops"
    if any(is_float(buffer.dtype) for buffer in model.buffers()):
        lines.append("not in buffers that training changes, nor in evaluation that reads them")
    if earlier and earlier != terms:
        lines.append(
            f"but perhaps not those of an unbroken run: the steps so far were of "
            f"{earlier.version}, for {earlier.processors}"
        )
    return "Exact: " + "\n       ".join(lines)


def _many(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{ending * (count != 1)}"
