"""A random call for each NumPy function in the table: `CALLS[name](draw)` gives its arguments.

Every float array among them is differentiated, unless it is wrapped in `Constant`.
"""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import ruda_np as rn
from ruda_np.arrays.table import NAMES, numpy_function
from ruda_np.autograd import trees


@dataclass
class Constant:
    value: np.ndarray


class Draw:
    """Hypothesis chooses shapes and options. Values are normal, so that none is on a kink."""

    def __init__(self, data):
        self.draw = data.draw
        self.rng = np.random.default_rng(self.int(0, 2**16))

    def int(self, low, high):
        return self.draw(st.integers(low, high))

    def one(self, *choices):
        return self.draw(st.sampled_from(choices))

    def shape(self, least=0, most=3, smallest=1):
        return tuple(self.int(smallest, 4) for _ in range(self.int(least, most)))

    def array(self, *shape):
        return self.rng.standard_normal(shape)

    def any(self, least=0, most=3, smallest=1):
        return self.array(*self.shape(least, most, smallest))

    def between(self, low, high, shape=None):
        return np.asarray(self.rng.uniform(low, high, self.shape() if shape is None else shape))

    def part_of(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(self.one(size, 1) for size in shape[self.int(0, len(shape)) :])

    def axis(self, x):
        return self.int(-x.ndim, x.ndim - 1)

    def axes(self, x):
        order = self.draw(st.permutations(range(x.ndim)))
        return self.one(None, self.axis(x), tuple(order[: self.int(1, x.ndim)]))

    def mask(self, *shape):
        return self.rng.random(shape) < 0.6

    def some(self, **options):
        return {name: value for name, value in options.items() if self.one(False, True)}

    def matrices(self, rows=None, columns=None):
        """With singular values well apart from 0 and from each other."""
        rows = rows or self.int(1, 4)
        u, s, vh = np.linalg.svd(self.array(*self.shape(0, 2), rows, columns or rows), False)
        return u * np.linspace(3, 1, s.shape[-1]) @ vh

    def symmetric(self):
        a = self.matrices()
        return a @ a.mT


class Call:
    def __init__(self, *args, **kwargs):
        self.tree = args, kwargs

    @property
    def inputs(self):
        return [x for x in trees.arrays(self.tree).values() if x.dtype == np.float64]

    def of(self, function):
        """The call as a function of its inputs."""

        def call(*inputs):
            rest, first = iter(inputs), inputs[0]

            def replaced(_, leaf):
                if isinstance(leaf, Constant):
                    return leaf.value.astype(first.dtype)
                if leaf is LIKE:
                    return first
                return next(rest) if getattr(leaf, "dtype", None) == np.float64 else leaf

            args, kwargs = trees.map_leaves(replaced, self.tree)
            return function(*args, **kwargs)

        return call


def function_named(name):
    """NumPy's. From version 2.5 on, it gives even real eigenvalues a complex dtype."""
    function = numpy_function(name)
    if name not in ("linalg.eig", "linalg.eigvals"):
        return function
    return lambda a: trees.map_arrays(lambda _, y: np.real(y), function(a))


def values_and_gradients(function, inputs):
    result, pullback = rn.vjp(function, *inputs)
    rng = np.random.default_rng(0)
    cotangent = trees.map_arrays(lambda _, y: rng.integers(-4, 5, y.shape), result)
    return list(trees.arrays(result).values()), pullback(cotangent)


LIKE = object()
CALLS = {}


def calls(names):
    def enter(function):
        CALLS.update(dict.fromkeys(names.split(), function))

    return enter


calls(
    "absolute fabs negative positive conjugate square exp exp2 expm1 sin cos arctan sinh cosh tanh "
    "arcsinh sinc deg2rad radians rad2deg degrees real real_if_close copy ravel"
)(lambda d: Call(d.any(smallest=0)))
calls("sqrt cbrt log log2 log10 log1p reciprocal")(lambda d: Call(d.between(0.2, 3)))
calls("arcsin arccos arctanh tan")(lambda d: Call(d.between(-0.9, 0.9)))
calls("arccosh")(lambda d: Call(d.between(1.1, 4)))


def _pair(d, make):
    shape = d.shape()
    a, b = make(d.part_of(shape)), make(d.part_of(shape))
    pair = a, d.one(lambda: b, lambda: Constant(b), lambda: 1.3, lambda: 2)()
    return Call(*pair[:: d.one(1, -1)])


BINARY = (
    "add subtract multiply maximum minimum fmax fmin hypot logaddexp logaddexp2 arctan2 copysign"
)
POSITIVE_BINARY = "divide power float_power remainder fmod"
calls(BINARY)(lambda d: _pair(d, lambda shape: d.array(*shape)))
calls(POSITIVE_BINARY)(lambda d: _pair(d, lambda shape: d.between(0.4, 2.5, shape)))
calls("ldexp")(lambda d: Call(x := d.any(), d.rng.integers(-3, 4, d.part_of(x.shape))))
calls("astype")(lambda d: Call(d.any(), float))
calls("array asarray")(lambda d: Call([[x := d.any(), x + 1]], like=LIKE))
calls("full")(lambda d: Call(shape := d.shape(), d.array(*d.part_of(shape)), like=LIKE))
calls("full_like")(lambda d: Call(x := d.any(), d.array(*d.part_of(x.shape))))
calls("where")(lambda d: Call(d.mask(*d.part_of((x := d.any()).shape)), x, d.one(0.5, d.array())))
calls("select")(lambda d: Call([d.mask(4), d.mask(3, 4)], [d.array(4), d.array(3, 1)], d.array()))
calls("nan_to_num")(lambda d: Call(np.append(d.array(3), [np.nan, np.inf]), posinf=d.int(1, 9)))


@calls("clip")
def _(d):
    x = d.any()
    low = d.one(None, -0.5, d.array(*d.part_of(x.shape)) - 0.5)
    return Call(x, low, d.one(0.6, d.array(*d.part_of(x.shape))))


def _with_nan(d, x):
    x = x.copy()
    x.flat[0] = np.nan
    return x


def _reduction(d, *, nan=False, extreme=False, spread=False, total=False):
    x = d.any(1, smallest=0 if total and not nan else 3 if spread else 2 if nan else 1)
    options = d.some(axis=d.axes(x), keepdims=True)
    if extreme or total:
        options |= d.some(initial=0.3)
    if not nan and (total or "initial" in options):
        options |= d.some(where=d.mask(*d.part_of(x.shape)))
    if spread:
        options |= d.some(ddof=1)
    return Call(_with_nan(d, x) if nan else x, **options)


calls("sum prod")(lambda d: _reduction(d, total=True))
calls("nansum nanprod")(lambda d: _reduction(d, total=True, nan=True))
calls("max amax min amin")(lambda d: _reduction(d, extreme=True))
calls("nanmax nanmin nanmean")(lambda d: _reduction(d, nan=True))
calls("mean ptp median")(_reduction)
calls("var std")(lambda d: _reduction(d, spread=True))
calls("nanvar nanstd")(lambda d: _reduction(d, spread=True, nan=True))
calls("cumsum cumprod sort")(lambda d: Call(x := d.any(1), d.one(None, d.axis(x))))
calls("nancumsum nancumprod")(lambda d: Call(_with_nan(d, x := d.any(1)), **d.some(axis=d.axis(x))))
calls("cumulative_sum cumulative_prod")(
    lambda d: Call(x := d.any(1), axis=d.axis(x), **d.some(include_initial=True))
)
_METHODS = "linear lower higher midpoint nearest hazen weibull inverted_cdf median_unbiased"


def _quantile(d, scale):
    x, q = d.any(1), d.one(0, 0.3, 1, [0.25, 0.5], [[0.1], [0.9]])
    options = d.some(axis=d.axes(x), keepdims=True, method=d.one(*_METHODS.split()))
    return Call(x, (np.array(q) * scale).tolist(), **options)


calls("quantile")(lambda d: _quantile(d, 1))
calls("percentile")(lambda d: _quantile(d, 100))


@calls("average")
def _(d):
    x = d.any(1)
    axis = d.axes(x)
    along = x.shape if axis is None else np.take(x.shape, np.ravel(axis))
    weights = d.between(0.5, 2, d.one(x.shape, tuple(along)))
    return Call(x, axis, weights, **d.some(returned=True, keepdims=True))


calls("cov")(lambda d: Call(d.array(4, 5), **d.some(y=d.array(4, 5), rowvar=False, bias=True)))
calls("corrcoef")(lambda d: Call(d.array(4, 5), **d.some(y=d.array(4, 5), rowvar=False)))
calls("diff")(
    lambda d: Call(x := d.any(1), d.int(0, 2), d.axis(x), **d.some(prepend=d.array(), append=x + 1))
)


@calls("trapezoid")
def _(d):
    y = d.any(1)
    axis = d.axis(y)
    return Call(y, axis=axis, **d.some(x=d.array(*d.one(y.shape, [y.shape[axis]])), dx=0.3))


@calls("gradient")
def _(d):
    order = d.int(1, 2)
    f = d.any(1, smallest=order + 1)
    axis = d.axis(f)
    uneven = np.cumsum(d.between(0.5, 2, f.shape[axis])).tolist()
    return d.one(
        Call(f), Call(f, 0.5, edge_order=order), Call(f, uneven, axis=axis, edge_order=order)
    )


calls("linspace")(
    lambda d: Call(
        x := d.any(), d.array(*d.part_of(x.shape)), d.int(1, 5), **d.some(endpoint=False, axis=-1)
    )
)

calls("reshape")(lambda d: Call(x := d.any(1), d.one(-1, (-1, len(x))), **d.some(order="F")))
calls("squeeze")(lambda d: Call(d.any()[None], **d.some(axis=0)))
calls("expand_dims")(lambda d: Call(d.any(), d.one(0, -1, (0, -1))))
calls("atleast_1d atleast_2d atleast_3d")(lambda d: Call(*(d.any() for _ in range(d.int(1, 2)))))
calls("transpose")(
    lambda d: Call(x := d.any(), **d.some(axes=d.draw(st.permutations(range(x.ndim)))))
)
calls("swapaxes moveaxis rollaxis")(lambda d: Call(x := d.any(1), d.axis(x), d.axis(x)))
calls("matrix_transpose linalg.matrix_transpose fliplr flipud")(lambda d: Call(d.any(2)))
calls("broadcast_to")(lambda d: Call(d.array(*d.part_of(shape := d.shape())), shape))
calls("broadcast_arrays")(lambda d: Call(x := d.any(), d.array(*d.part_of(x.shape))))
calls("meshgrid")(lambda d: Call(d.any(1, 1), d.any(1, 1), **d.some(sparse=True, indexing="ij")))
calls("flip")(lambda d: Call(x := d.any(1), d.axes(x)))
calls("rot90")(lambda d: Call(d.any(2), d.int(-3, 3), **d.some(axes=(-1, 0))))


def _pieces(d, least=0):
    x = d.any(least)
    return [x, d.one(x * 2, Constant(x * 2)), x - 1][: d.int(1, 3)]


calls("concatenate")(lambda d: Call(xs := _pieces(d, 1), d.one(None, d.axis(xs[0]))))
calls("stack")(lambda d: Call(xs := _pieces(d), d.int(-1, xs[0].ndim)))
calls("vstack hstack dstack column_stack")(lambda d: Call(tuple(_pieces(d))))
calls("append")(lambda d: Call(x := d.any(1), x * 2, **d.some(axis=d.axis(x))))
calls("block")(lambda d: Call([[d.array(2, 2), d.array(2, 1)], [d.array(1, 2), d.array()]]))
_CUTS = 2, [1], [1, 3], [3, 1], [0, 9]
calls("split")(lambda d: Call(x := d.array(4, 2, 6), d.one(*_CUTS), d.axis(x)))
calls("array_split")(lambda d: Call(x := d.any(1), d.one(3, *_CUTS), axis=d.axis(x)))
calls("vsplit hsplit dsplit")(lambda d: Call(d.array(4, 2, 6), d.one(*_CUTS)))
calls("unstack")(lambda d: Call(x := d.any(1), axis=d.axis(x)))
calls("tile")(lambda d: Call(d.any(), d.one(2, d.shape(1, 3, 0))))
calls("roll")(lambda d: Call(x := d.any(1), d.int(-5, 5), d.one(d.axes(x), (0, 0))))
calls("trim_zeros")(lambda d: Call(d.array(5), d.one("f", "b", "fb")))
calls("resize")(lambda d: Call(d.any(), d.shape()))


@calls("take")
def _(d):
    x, mode = d.any(1), d.one("raise", "wrap", "clip")
    axis = d.one(None, d.axis(x))
    size = (x.size if axis is None else x.shape[axis]) + 2 * (mode != "raise")
    return Call(x, d.rng.integers(-size, size, d.shape(0, 2, 0)), axis, mode=mode)


@calls("take_along_axis")
def _(d):
    x = d.any(1)
    axis = d.axis(x)
    shape = [d.one(size, 1) for size in x.shape]
    shape[axis] = d.int(1, 5)
    return Call(x, d.rng.integers(-x.shape[axis], x.shape[axis], shape), axis)


calls("repeat")(
    lambda d: Call(x := d.any(1), d.one(0, 2, d.rng.integers(3, size=len(x))), axis=-x.ndim)
)
calls("delete")(
    lambda d: Call(x := d.any(1), d.one(0, [-1], slice(1, 3)), **d.some(axis=d.axis(x)))
)
calls("insert")(
    lambda d: Call(x := d.any(1), d.one(0, [0, 1]), d.array(), **d.some(axis=d.axis(x)))
)
calls("compress")(lambda d: Call(d.mask(len(x := d.any(1))), x, **d.some(axis=0)))
calls("extract")(lambda d: Call(d.mask(*(x := d.any(1)).shape), x))
calls("choose")(lambda d: Call(d.rng.integers(2, size=(3, 4)), [d.array(4), d.array(3, 1)]))
calls("partition")(lambda d: Call(x := d.any(1, smallest=2), d.int(0, 1), d.one(None, d.axis(x))))
calls("diag diagflat")(lambda d: Call(d.any(1, 2), k=d.int(-2, 2)))
calls("tril triu")(lambda d: Call(d.any(1), d.int(-2, 2)))
calls("diagonal trace")(
    lambda d: Call(d.any(2), d.int(-2, 2), **d.one({}, {"axis1": -1, "axis2": 0}))
)
calls("linalg.diagonal linalg.trace")(lambda d: Call(d.any(2), offset=d.int(-2, 2)))
calls("lib.stride_tricks.sliding_window_view")(
    lambda d: Call(x := d.any(1, smallest=2), 2, axis=d.axis(x))
)


@calls("pad")
def _(d):
    x = d.any(1)
    widths = d.one(2, (1, 5), [(d.int(0, 2), d.int(0, 2)) for _ in x.shape])
    if (mode := d.one("constant", "edge", "reflect", "symmetric", "wrap")) != "constant":
        return Call(x, widths, mode)
    return Call(x, widths, **d.some(constant_values=d.one(1.5, (1, 2), d.array(2))))


@calls("einsum")
def _(d):
    sizes, outer = {label: d.int(1, 3) for label in "abcdE"}, d.shape(0, 2)
    terms = ["".join(d.one(*sizes) for _ in range(d.int(0, 3))) for _ in range(d.int(1, 4))]
    dots, arrays = d.one("", "..."), []
    for term in terms:
        own = {label: d.one(size, size, 1) for label, size in sizes.items()}
        arrays.append(d.array(*(d.part_of(outer) if dots else ()), *map(own.get, term)))
    labels = d.draw(st.permutations(sorted(set("".join(terms)))))
    output = d.one("", "->" + "".join(labels[: d.int(0, len(labels))]) + dots)
    return Call(",".join(dots + term for term in terms) + output, *arrays)


def _factors(d):
    inner, outer = d.int(1, 4), d.shape(0, 2)
    left = d.one((inner,), (*d.part_of(outer), d.int(1, 3), inner))
    return Call(d.array(*left), d.array(*d.one((inner,), (*d.part_of(outer), inner, d.int(1, 3)))))


calls("matmul linalg.matmul dot")(_factors)
calls("matvec")(lambda d: Call(a := d.any(2), d.array(*d.part_of(a.shape[:-2]), a.shape[-1])))
calls("vecmat")(lambda d: Call(d.array(*d.part_of((b := d.any(2)).shape[:-2]), b.shape[-2]), b))
calls("vecdot linalg.vecdot")(lambda d: Call(x := d.any(1), d.array(*x.shape), axis=d.axis(x)))
calls("inner")(lambda d: Call(x := d.any(), d.array(*d.shape(0, 2), *x.shape[-1:])))
calls("vdot")(lambda d: Call(x := d.any(), d.array(x.size)))
calls("outer kron")(lambda d: Call(d.any(), d.any()))
calls("linalg.outer")(lambda d: Call(d.any(1, 1), d.any(1, 1)))
calls("convolve correlate")(
    lambda d: Call(d.any(1, 1), d.any(1, 1), d.one("full", "same", "valid"))
)
calls("polyval")(lambda d: Call(d.any(1, 1), d.any()))
calls("cross linalg.cross")(lambda d: Call(d.array(3, 2, 3), d.array(3, 1, 3), **d.some(axis=0)))
calls("tensordot linalg.tensordot")(
    lambda d: Call(
        d.array(2, 3, 3), d.array(3, 3, 2), axes=d.one(0, 1, 2, (0, -1), ([2, 0], [1, 2]))
    )
)
calls("linalg.multi_dot")(
    lambda d: Call([d.array(*d.shape(0, 1), 3), d.array(3, 4), d.array(4, *d.shape(0, 1))])
)

calls("linalg.inv linalg.det linalg.slogdet")(lambda d: Call(d.matrices()))
calls("linalg.matrix_power")(lambda d: Call(d.matrices(), d.int(-3, 5)))
calls("linalg.pinv linalg.svdvals")(lambda d: Call(d.matrices(d.int(1, 4), d.int(1, 4))))
calls("linalg.svd")(lambda d: Call(d.matrices(d.int(1, 4), d.int(1, 4)), False, d.one(True, False)))
calls("linalg.qr")(lambda d: Call(d.matrices(4, d.int(1, 4))))
calls("linalg.cholesky")(lambda d: Call(d.symmetric(), **d.some(upper=True)))
calls("linalg.eigh linalg.eigvalsh")(lambda d: Call(d.symmetric(), **d.some(UPLO="U")))
calls("linalg.eig linalg.eigvals")(
    lambda d: Call(np.diag([1.0, 2.5, 4]) + 0.2 * d.between(-1, 1, (*d.shape(0, 1), 3, 3)))
)


@calls("linalg.solve")
def _(d):
    a = d.matrices()
    size = a.shape[-1]
    return Call(a, d.array(*d.one((size,), (*d.part_of(a.shape[:-2]), size, 2))))


_VECTOR_ORDERS, _MATRIX_ORDERS = (2, 1, 3, 0.5, -1, np.inf, -np.inf), ("fro", "nuc", 1, -1, 2, -2)
calls("linalg.vector_norm")(
    lambda d: Call(
        x := d.any(1), **d.some(axis=d.axes(x), keepdims=True, ord=d.one(*_VECTOR_ORDERS))
    )
)
calls("linalg.matrix_norm")(
    lambda d: Call(d.matrices(3, 2), **d.some(keepdims=True, ord=d.one(np.inf, *_MATRIX_ORDERS)))
)


@calls("linalg.norm")
def _(d):
    x, options = d.matrices(2, 3), d.some(keepdims=True)
    return d.one(
        Call(x, **options),
        Call(x, d.one(None, *_VECTOR_ORDERS), d.axis(x), **options),
        Call(x, d.one(None, -np.inf, *_MATRIX_ORDERS), d.one((-2, -1), (-1, -2)), **options),
    )


def _enter_methods(name, make):
    CALLS[f"{name}.reduce"] = lambda d: Call(
        x := make(d, d.shape(1)), **d.some(axis=d.axis(x), keepdims=True, initial=1.1)
    )
    CALLS[f"{name}.accumulate"] = lambda d: Call(x := make(d, d.shape(1)), **d.some(axis=d.axis(x)))
    CALLS[f"{name}.outer"] = lambda d: Call(make(d, d.shape(0, 2)), make(d, d.shape(0, 2)))


for _name in BINARY.split():
    _enter_methods(_name, lambda d, shape: d.array(*shape))
for _name in ("divide", "power"):
    _enter_methods(_name, lambda d, shape: d.between(0.6, 1.5, shape))

# With AVX-512, NumPy's own `reduce` of these is wrong beyond two terms. `accumulate` is right.
for _name in ("power", "arctan2"):
    CALLS[f"{_name}.reduce"] = lambda d: Call(d.between(0.6, 1.5, (2, *d.shape(0, 2))))

UNCALLED = sorted(NAMES.keys() - CALLS.keys())
CALLS = {name: make for name, make in CALLS.items() if numpy_function(name)}  # in this NumPy
