"""An SDE-BNN as one SDE, over its weights, their KL and the activations, and its two networks."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from tfp_bdl._backend import Layout, compiling, ops
from tfp_bdl._base import Tensor, checks
from tfp_bdl._keras import apply, has_users_layer, keras_internals
from tfp_bdl._model import RandomLayer
from tfp_bdl.sde import (
    Diffusion,
    Equation,
    Options,
    Status,
    Structure,
    Times,
    checked_drift,
    integrate,
    nan_unless,
    new_path,
    raise_unless_solved,
)

ESTIMATORS = ("standard", "full", "stl")
_NOISY = (keras.layers.GaussianNoise, keras.layers.GaussianDropout, keras.layers.AlphaDropout)


class VectorField:
    """A Keras model of a state, and perhaps of the time, as a pure function of its weights.

    It builds `model` for states of `shape`, and checks it. `name` is the user's argument.

    Attributes:
        variables: The weights that were made trainable, even if they are frozen now.
    """

    def __init__(self, name: str, model: keras.Layer, shape: Sequence[Any], dtype: str) -> None:
        self._model = model
        self._inputs = getattr(model, "inputs", None) or []
        self._takes_two = not self._inputs and _required_arguments(model.call) == 2
        self._check_shape(name, (None, *shape[1:]), dtype)
        check_layers(name, model)
        self.variables = keras_internals.created_trainable(model)
        if not self.variables:
            raise ValueError(checks.message(name, "a model with weights", model))

    def read(self) -> list[Tensor]:
        return _read(self.variables)

    def bind(self) -> Callable[[Sequence[Tensor], Tensor, Tensor], Tensor]:
        """The model as a function of `(weights, time, state)`.

        Its other variables are read now. A `Posterior` supplies their values in a scope that has
        ended by the time of a backward pass.
        """
        own = set(map(id, self.variables))
        others = [variable for variable in self._model.variables if id(variable) not in own]
        variables, fixed = [*self.variables, *others], _read(others)
        watched = self.variables if has_users_layer(self._model) else ()

        def field(weights: Sequence[Tensor], time: Tensor, state: Tensor) -> Tensor:
            def times(shape: Sequence[int]) -> Tensor:
                return ops.full([ops.shape(state)[0], *shape], time)

            call = functools.partial(self._call, state=state, times=times)
            result = apply(self._model, variables, [*weights, *fixed], call, watched=watched)
            return ops.cast(result.outputs, state.dtype)

        return compiling.for_loops(field)

    def _call(self, model: keras.Layer, state: Any, times: Callable[[Sequence[int]], Any]) -> Any:
        """`times(shape)` gives the time, in that shape for each example."""
        if self._takes_two:
            return model(state, times([1]), training=False)
        if not self._inputs or isinstance(model, keras.Sequential):
            return model(state, training=False)
        others = [times([size or 1 for size in time.shape[1:]]) for time in self._inputs[1:]]
        inputs = keras.tree.pack_sequence_as(self._model.input, [state, *others])
        return model(inputs, training=False)

    def _check_shape(self, name: str, shape: tuple[Any, ...], dtype: str) -> None:
        rule = f"a model from a state of shape {shape}, or from (state, time), to that shape"
        declared = [tuple(tensor.shape) for tensor in self._inputs]
        if len(declared) == 2 and isinstance(self._model.input, dict):
            raise ValueError(f"`{name}` must be {rule}. Received: a dict of inputs, with no order")
        if len(declared) > 2 or (declared and not checks.can_be_equal(declared[0], shape)):
            raise ValueError(f"`{name}` must be {rule}. Received: one with inputs {declared}")
        state = keras.KerasTensor(shape, dtype)
        outputs = self._call(self._model, state, lambda n: keras.KerasTensor((None, *n), dtype))
        if keras.tree.is_nested(outputs) or not checks.can_be_equal(outputs.shape, shape):
            found = keras.tree.map_structure(lambda output: tuple(output.shape), outputs)
            raise ValueError(f"`{name}` must be {rule}. Received: one with outputs {found}")


def check_layers(name: str, model: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(checks.message(name, "a Keras model or layer", model))
    for layer in keras_internals.all_layers(model):
        if reason := _objection(layer):
            raise ValueError(
                f"`{name}` must not hold {reason}. Received: {layer.name!r}, "
                f"a {type(layer).__name__}"
            )


def _objection(layer: keras.Layer) -> str | None:
    if isinstance(layer, keras.layers.BatchNormalization):
        return (
            "BatchNormalization, whose statistics would mix all depths and all draws; use "
            "LayerNormalization or GroupNormalization"
        )
    drops = isinstance(layer, keras.layers.Dropout) and layer.rate > 0
    if drops or isinstance(layer, (RandomLayer, *_NOISY)):
        return "a random layer: the solver needs a function, and its weights are random already"
    if layer.activity_regularizer is not None:
        return "an activity regularizer, whose loss cannot leave the solver's loop"
    return None


def _read(variables: Sequence[keras.Variable]) -> list[Tensor]:
    with keras_internals.without_autocast():
        return [ops.on_device(variable.value) for variable in variables]


def _required_arguments(function: Any) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def _are_rows_finite(activations: Tensor) -> Tensor:
    """For each time and example, in a shape that broadcasts to `activations`."""
    return ops.all(ops.isfinite(activations), list(range(2, activations.ndim)), keepdims=True)


class Solution(NamedTuple):
    times: Tensor
    weights: Tensor  # [times, number of weights]
    activations: Tensor | None  # [times, examples, ...]
    kl: Tensor  # Up to the last of the times.


def solver_options(
    num_steps: Any, method: Any, gradient: Any, rtol: Any, atol: Any, max_steps: Any
) -> Options:
    step_size = 1 / checks.integer("num_steps", num_steps)
    if (rtol, atol) != (None, None):
        limits = {"rtol": rtol, "atol": atol, "max_steps": max_steps}
        return Options.checked(method, gradient, is_guarded=False, **limits)
    if method is None and gradient != "reversible":
        method = "euler"
    return Options.checked(method, gradient, step_size=step_size, is_guarded=False)


class Process:
    """The SDE whose state is `[weights, KL per weight, activations]`, the last only with inputs.

    If it is `standardized`, the state holds the weights less their prior mean, w(0) exp(-t).
    """

    def __init__(
        self, dynamics: VectorField, drift: VectorField, dtype: str, standardized: bool
    ) -> None:
        self.dynamics, self.drift, self.dtype = dynamics, drift, dtype
        self.layout, self._standardized = Layout(dynamics.variables), standardized

    def solve(
        self, inputs: Any, sigma: float, estimator: str, options: Options, times: Times, seed: Any
    ) -> Solution:
        is_plain = sigma == 0 or options.step_size is None
        start = self.layout.flatten([ops.cast(part, self.dtype) for part in self.dynamics.read()])
        equation = self._equation(start, inputs, sigma, "standard" if is_plain else estimator)
        path = new_path(options, times, seed)
        results, ito_sum = integrate(equation, options, path, times)
        weights, kl_per_weight, *activations = results.states
        kl = self.layout.size * kl_per_weight[-1] + ito_sum
        is_solved = ops.equal(results.status, int(Status.SUCCESS))
        is_usable = is_solved
        if options.step_size is not None:  # The examples share only the weights' path.
            is_usable = ops.all(ops.isfinite(weights))
        activations = [nan_unless(is_usable & _are_rows_finite(h), h) for h in activations]
        kl, activations = raise_unless_solved(
            results.status, (nan_unless(is_solved, kl), activations)
        )
        weights = self._weights(start, results.times[:, None], weights)
        return Solution(results.times, weights, next(iter(activations), None), kl)

    def _weights(self, start: Tensor, t: Tensor, state: Tensor) -> Tensor:
        return state + start * ops.exp(-t) if self._standardized else state

    def _equation(self, start: Tensor, inputs: Any, sigma: float, estimator: str) -> Equation:
        dynamics, network, phi = self.dynamics.bind(), self.drift.bind(), self.drift.read()
        # phi is the drift network's parameters. Sticking the landing stops their gradient in the
        # Ito integral only, and there it still flows through the network's input, w(t).
        ito_phi = [ops.stop_gradient(part) for part in phi] if estimator == "stl" else phi
        data = [] if inputs is None else [inputs]

        def learned_drift(parameters: Any, t: Tensor, weights: Tensor) -> Tensor:
            if not (self._standardized and sigma):
                return ops.reshape(network(parameters, t, weights[None]), [-1])
            return sigma * ops.reshape(network(parameters, t, weights[None] / sigma), [-1])

        def drift_fn(t: Tensor, state: list[Tensor]) -> list[Any]:
            weights, _, *activations = state
            learned = learned_drift(phi, t, weights)
            kl_rate = ops.mean(ops.square(learned)) / (2 * sigma**2) if sigma else 0.0
            pieces = self.layout.split(self._weights(start, t, weights))
            flow = [dynamics(pieces, t, h) for h in activations]
            return [learned - weights, kl_rate, *flow]

        def ito_fn(t: Tensor, state: list[Tensor]) -> list[Any]:
            return [learned_drift(ito_phi, t, state[0]) / sigma, None, *[None] * len(data)]

        first = ops.zeros_like(start) if self._standardized else start
        structure = Structure([first, ops.zeros([], self.dtype), *data])
        return Equation(
            checked_drift("dynamics", drift_fn, structure),
            Diffusion([sigma, None, *[None] * len(data)], structure),
            structure.initial,
            integrands=None if estimator == "standard" else ito_fn,
        )


@keras.saving.register_keras_serializable("tfp_bdl.layers")
class BottleneckDrift(keras.Layer):
    """The drift network: what an SDE-BNN's posterior adds to the drift of its prior.

    It is a narrow MLP from all the weights to their drift, so its cost is linear in their number.
    Each layer is (x W + b) sigmoid(a t + c) + d t. The last starts at zero, and so the posterior
    starts as the prior.
    """

    def __init__(self, units: Sequence[int], seed: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.seed = tuple(units), seed

    def build(self, state_shape: Sequence[Any]) -> None:
        widths = [state_shape[-1], *self.units, state_shape[-1]]
        self._stages = [
            self._add_stage(depth, shape) for depth, shape in enumerate(itertools.pairwise(widths))
        ]

    def call(self, state: Tensor, time: Tensor) -> Tensor:
        for depth, variables in enumerate(self._stages):
            kernel, bias, gate_slope, gate_bias, slope = map(ops.convert, variables)
            state = ops.tanh(state) if depth else state
            gate = ops.sigmoid(time * gate_slope + gate_bias)
            state = (ops.matmul(state, kernel) + bias) * gate + time * slope
        return state

    def compute_output_shape(self, state_shape: Sequence[Any]) -> Sequence[Any]:
        return state_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units, "seed": self.seed}

    def _add_stage(self, depth: int, shape: tuple[int, int]) -> list[keras.Variable]:
        glorot = keras.initializers.GlorotUniform(seed=(self.seed + depth) % (2**31 - 1))
        start = "zeros" if depth == len(self.units) else glorot
        kernel = self.add_weight(shape, start, name=f"kernel_{depth}")
        names = ("bias", "gate_slope", "gate_bias", "slope")
        return [kernel, *(self.add_weight(shape[1:], "zeros", name=f"{n}_{depth}") for n in names)]
