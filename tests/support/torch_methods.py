"""Calls of PyTorch's tensor methods, each on one tensor [2, 4, 3]."""

METHODS = [
    lambda x: x.view(x.size(0), -1).t().contiguous().view_as(x) * x.numel() / x.dim(),
    lambda x: x.split(3, dim=1) + x.chunk(3, -1) + x.chunk(3, 1) + x.unbind(1),
    lambda x: x.masked_fill(x[0] > 0, float("-inf"))[..., :2].exp(),
    lambda x: (x.softmax(1), x.log_softmax(dim=-1), x.logsumexp((0, 2), keepdim=True)),
    lambda x: (x.clamp(min=0.1), x.clamp(max=x.abs().sqrt()[0]), x.clip(-1, 1)),
    lambda x: (x.var(), x.var(1), x.std(dim=-1, keepdim=True), x.var(-1, unbiased=False)),
    lambda x: (x.var(False), x.std((0, 1), correction=2), x.norm(), x.norm(1, dim=-1)),
    lambda x: (x.argmax(), x.argmin(1), x.argmax(dim=-1, keepdim=True), x.amax(1), x.prod(0)),
    lambda x: (*x.sort(1, descending=True), *x.topk(2, dim=1), x.argsort()),
    lambda x: (x.gather(1, x.argsort(1)[:, :2]), x.index_select(2, x[0, 0].argsort()[:2])),
    lambda x: (x[:, :1].expand(5, -1, 2, 3), x[0].expand_as(x), x.repeat(2, 1, 1, 2)),
    lambda x: (x.flip(0, 2), x.roll(1, 1), x.repeat_interleave(2, 1), x.unflatten(1, (2, -1))),
    lambda x: (x.square().rsqrt().log1p(), x.neg().expm1().relu(), x.sigmoid().log2().tanh()),
    lambda x: (x.tril(), x.triu(1), x.bmm(x.mT), x[0].mm(x[1].T), x.pow(3).maximum(x)),
    lambda x: (x.sign() * x.floor() * x, x.isnan().all(), x.eq(x[0]).long().sum(), x.ne(0)),
    lambda x: (x > 0).float().type_as(x) * x.clone() + x.new_ones(3) + x.new_zeros((4, 1)),
    lambda x: (*x.topk(2, 1, False), x.gt(0), x.flip(dims=(1,)), x.new_full((2,), 3)),
    lambda x: (x * 2).masked_fill_(x > 0, 1).add_(x, alpha=2) * (x.le(9).sum() / 48).type_as(x),
    lambda x: x.scatter_add(1, x.argsort(1) // 2, x.cumsum(1) * x.cumprod(2)),
]
