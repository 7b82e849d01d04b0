"""Tensors and variables of NumPy, JAX and TensorFlow, handled alike.

An operation has NumPy's name, and runs in the library that its arguments belong to. With mixed
arguments, TensorFlow takes priority over JAX, and JAX over NumPy. On the TensorFlow backend every
operation runs in TensorFlow, except inside `in_numpy`. `on_tensorflow/ops.py` documents them all.

`keras.ops` would not do, since it always runs on Keras's backend. On JAX, the kernels of `mcmc`
still apply our rules to TensorFlow's tensors, and a `Prediction` is still summarised in float64,
which JAX turns off by default.
"""

import builtins
import contextlib
import contextvars
import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras

from tfp_bdl._backend import late
from tfp_bdl._base import Tensor, TensorLike

# The libraries, in rising priority, and the module that has each one's operations.
_NUMPY, _JAX, _TENSORFLOW = range(3)
_MODULES = ("numpy_ops", "on_jax.ops", "on_tensorflow.ops")
_BACKEND = _TENSORFLOW if late.ON_TENSORFLOW else _JAX
_LIBRARY_OF_PACKAGE = {
    "jax": _JAX,
    "jaxlib": _JAX,
    "tensorflow": _TENSORFLOW,
    "tensorflow_probability": _TENSORFLOW,
}
_is_in_numpy = contextvars.ContextVar("is_in_numpy", default=False)


def _operation(name: str) -> Callable[..., Any]:
    def run(*arguments: Any, **options: Any) -> Any:
        if _is_in_numpy.get():
            library = _NUMPY
        else:
            library = _TENSORFLOW if late.ON_TENSORFLOW else _library_among(arguments)
        return getattr(_operations_of(library), name)(*arguments, **options)

    vars(run)["autograph_info__"] = None  # AutoGraph's mark of a function that it need not rewrite.
    return run


@functools.cache
def _operations_of(library: int) -> Any:
    module = importlib.import_module(f"tfp_bdl._backend.{_MODULES[library]}")
    return getattr(module, "OPS", module)


def _library_among(values: Iterable[Any], lowest: int = _NUMPY) -> int:
    for value in values:
        if isinstance(value, list | tuple):
            lowest = _library_among(value, lowest)
        else:
            lowest = max(lowest, _library_of_class(value.__class__))
    return lowest


@functools.cache
def _library_of_class(cls: Any) -> int:
    if issubclass(cls, keras.Variable):
        return _BACKEND
    packages = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return max(_LIBRARY_OF_PACKAGE.get(package, _NUMPY) for package in packages)


# Making tensors.
convert = _operation("convert")
cast = _operation("cast")
zeros = _operation("zeros")
ones = _operation("ones")
zeros_like = _operation("zeros_like")
ones_like = _operation("ones_like")
full = _operation("full")
eye = _operation("eye")
arange = _operation("arange")
word_range = _operation("word_range")
one_hot = _operation("one_hot")

# Inspecting tensors.
dtype_of = _operation("dtype_of")
is_tensor = _operation("is_tensor")
is_dense = _operation("is_dense")
has_value = _operation("has_value")
static_value = _operation("static_value")
shape = _operation("shape")
static_shape = _operation("static_shape")
dynamic_shape = _operation("dynamic_shape")
size = _operation("size")

# Element by element.
abs = _operation("abs")
sign = _operation("sign")
floor = _operation("floor")
ceil = _operation("ceil")
rint = _operation("rint")
square = _operation("square")
sqrt = _operation("sqrt")
rsqrt = _operation("rsqrt")
exp = _operation("exp")
log = _operation("log")
log1p = _operation("log1p")
lgamma = _operation("lgamma")
sin = _operation("sin")
tanh = _operation("tanh")
relu = _operation("relu")
sigmoid = _operation("sigmoid")
softplus = _operation("softplus")
isfinite = _operation("isfinite")
isnan = _operation("isnan")
equal = _operation("equal")
not_equal = _operation("not_equal")
maximum = _operation("maximum")
minimum = _operation("minimum")
clip = _operation("clip")
where = _operation("where")
add_n = _operation("add_n")
add_bias = _operation("add_bias")
left_shift = _operation("left_shift")
right_shift = _operation("right_shift")
bitcast = _operation("bitcast")

# Along an axis.
all = _operation("all")
any = _operation("any")
sum = _operation("sum")
mean = _operation("mean")
cumsum = _operation("cumsum")
amax = _operation("amax")
argmax = _operation("argmax")
softmax = _operation("softmax")
cross_entropy = _operation("cross_entropy")

# Rearranging.
reshape = _operation("reshape")
ensure_shape = _operation("ensure_shape")
expand_dims = _operation("expand_dims")
squeeze = _operation("squeeze")
swapaxes = _operation("swapaxes")
broadcast_to = _operation("broadcast_to")
stack = _operation("stack")
unstack = _operation("unstack")
concatenate = _operation("concatenate")
split = _operation("split")
tile = _operation("tile")
repeat = _operation("repeat")
pad = _operation("pad")
take = _operation("take")
sort = _operation("sort")
searchsorted = _operation("searchsorted")

# Linear algebra.
diag = _operation("diag")
diagonal = _operation("diagonal")
matmul = _operation("matmul")
tensordot = _operation("tensordot")
inner_products = _operation("inner_products")
triangular_factor = _operation("triangular_factor")
cholesky = _operation("cholesky")
cholesky_solve = _operation("cholesky_solve")
solve_lower = _operation("solve_lower")
solve_positive = _operation("solve_positive")

# Gradients and control flow.
identity = _operation("identity")
stop_gradient = _operation("stop_gradient")
cond = _operation("cond")
while_loop = _operation("while_loop")
assert_all = _operation("assert_all")


@contextlib.contextmanager
def in_numpy() -> Iterator[None]:
    """Runs this thread's operations in NumPy, on either backend, so that nothing is traced."""
    token = _is_in_numpy.set(True)
    try:
        yield
    finally:
        _is_in_numpy.reset(token)


def namespace(*values: Any) -> Any:
    """The operations of the values' library, or else of Keras's backend; never NumPy's."""
    return _operations_of(_library_among(values, _BACKEND))


def on_device(value: TensorLike) -> Tensor:
    """The value as a tensor of Keras's backend, which a model can be called on."""
    return namespace().convert(value)


def for_tfp(value: TensorLike) -> Tensor:
    """The value as a tensor of TensorFlow, which a TFP distribution can be made of."""
    is_of_jax = not late.ON_TENSORFLOW and _library_among([value]) == _JAX
    if is_of_jax and not namespace().has_value(value):
        raise NotImplementedError(
            "JAX cannot trace a TFP distribution, which a likelihood or a prior of your own makes "
            "in `distribution`. Use a built-in one, or override `log_prob` in `keras.ops`; or set "
            "KERAS_BACKEND=tensorflow."
        )
    late.imported("tensorflow", "A TFP distribution")
    if is_of_jax:
        value = keras.ops.convert_to_numpy(value)
    return _operations_of(_TENSORFLOW).convert(value)


def is_variable(value: Any) -> bool:
    """Whether the value is a variable of Keras or of TensorFlow."""
    tensorflow = sys.modules.get("tensorflow")
    return isinstance(value, (keras.Variable, tensorflow.Variable if tensorflow else ()))


def is_tf_dataset(value: Any) -> bool:
    tensorflow = sys.modules.get("tensorflow")
    return isinstance(value, tensorflow.data.Dataset if tensorflow else ())


def path_of(variable: keras.Variable) -> str:
    """The variable's path, or the name of a TensorFlow variable, which has no path."""
    return getattr(variable, "path", variable.name)


def positions_of(some: Sequence[keras.Variable], among: Sequence[keras.Variable]) -> list[int]:
    position_of = {id(variable): position for position, variable in enumerate(among)}
    return [position_of[id(variable)] for variable in some]


def steps_taken(optimizer: keras.Optimizer) -> int:
    return int(keras.ops.convert_to_numpy(optimizer.iterations))


def saved_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The optimizer's variables, without those that it lists only so that JAX keeps them."""
    return [each for each in optimizer.variables if not getattr(each, "is_transient", False)]


class Layout:
    """Joins tensors shaped as `parts` into one vector, and splits such a vector again.

    The first `batch_rank` axes of each of `parts` are not counted in its shape.
    """

    def __init__(self, parts: Sequence[Any], batch_rank: int = 0) -> None:
        self.shapes = [list(part.shape[batch_rank:]) for part in parts]
        self._sizes = [math.prod(part_shape) for part_shape in self.shapes]
        self.size: int = builtins.sum(self._sizes)

    def flatten(self, parts: Sequence[Tensor]) -> Tensor:
        """A tensor `[..., size]`, from parts with any leading axes."""
        columns = []
        for part, part_shape, length in zip(parts, self.shapes, self._sizes, strict=True):
            part = convert(part)
            leading = part.shape[: part.ndim - len(part_shape)]
            columns.append(reshape(part, [*(-1 if n is None else n for n in leading), length]))
        return concatenate(columns, -1)

    def split(self, vector: Tensor) -> list[Tensor]:
        columns = split(vector, self._sizes, -1)
        return [
            reshape(column, [*vector.shape[:-1], *part_shape])
            for column, part_shape in zip(columns, self.shapes, strict=True)
        ]
