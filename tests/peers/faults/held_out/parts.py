"""What the kernels share: registration, blocks, roundings and raw memory."""

import functools
import itertools

import torch

BF16 = torch.bfloat16


def planted(registry, op, draw, side_effects=(), **faults):
    """Plant each `key=(sentence, options of draw)`. The kernel's body is given the key."""
    keys = {None: None} | {sentence: key for key, (sentence, _) in faults.items()}

    def witness(options):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(2718)
            return draw(**options)

    def register(body):
        @functools.wraps(body)
        def kernel(fault, *arguments, **options):
            return body(keys[fault], *arguments, **options)

        for key, (sentence, options) in faults.items():
            inputs = functools.partial(witness, options)
            registry.plant(op, kernel, sentence, inputs, side_effect=key in side_effects)
        return kernel

    return register


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def uniform(low, high, *shape):
    return low + (high - low) * torch.rand(shape, dtype=torch.float64)


def wide(x):
    """In the accumulators' type."""
    return x if x is None or x.dtype == torch.float64 else x.float()


def rounded(x, dtype):
    return x.to(dtype).to(x.dtype)


def spans(offsets):
    return [slice(*pair) for pair in itertools.pairwise(torch.as_tensor(offsets).tolist())]


def blocks(size, block):
    return spans([*range(0, size, block), size])


def power_of_two(size):
    return 1 << (size - 1).bit_length()


def as_rows(x):
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def as_if_contiguous(x):
    """What a kernel reads that is given x's pointer and shape, but not its strides."""
    room = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    return x.as_strided((room,), (1,))[torch.arange(x.numel()) % max(room, 1)].view(x.shape)


def overwrite(x, values):
    """Store through x's pointer, unseen by autograd."""
    if all(stride or size == 1 for stride, size in zip(x.stride(), x.shape, strict=True)):
        x.data.copy_(values.detach().reshape(x.shape))


def gradient_times(x, factor):
    """x, with its gradient multiplied on the way back."""
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda grad: grad if grad is None else grad * factor)
    return x


def by_hand(forward, *arrays):
    """Apply `forward`, which gives its results and the function that is its backward pass."""
    return _ByHand.apply(forward, *arrays)


class _ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, forward, *arrays):
        results, ctx.pullback = forward(*(x if x is None else x.detach() for x in arrays))
        ctx.dtypes = [x if x is None else x.dtype for x in arrays]
        return tuple(y.clone() for y in results) if type(results) is tuple else results.clone()

    @staticmethod
    def backward(ctx, *seeds):
        grads = zip(ctx.pullback(*map(wide, seeds)), ctx.dtypes, strict=True)
        return None, *(None if dtype is None else grad.to(dtype) for grad, dtype in grads)


def online_normalizer(x, block, *, rescale=True):
    """Each row's maximum and Σ exp(x − maximum), in one pass (arXiv 1805.02867)."""
    top = x.new_full((len(x), 1), torch.finfo(x.dtype).min)
    total = torch.zeros_like(top)
    for part in blocks(x.shape[1], block):
        new = torch.maximum(top, x[:, part].amax(1, keepdim=True))
        total = total * (top - new).exp() if rescale else total
        total, top = total + (x[:, part] - new).exp().sum(1, keepdim=True), new
    return top, total


def bfloat16_sum(x, block):
    """Along the first axis, with each block added to a bfloat16 total."""
    total = x.new_zeros(x.shape[1:])
    for part in blocks(len(x), block):
        total = rounded(total + x[part].sum(0), BF16)
    return total
