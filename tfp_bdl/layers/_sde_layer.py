"""The `SDEBNN` layer, an infinitely deep Bayesian block (Xu, Chen, Li & Duvenaud 2022)."""

import dataclasses
import threading
import weakref
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base import Shape, Tensor, TensorLike, checks
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import copy_model
from tfp_bdl.layers._sde_process import (
    ESTIMATORS,
    BottleneckDrift,
    Process,
    Solution,
    VectorField,
    check_layers,
    solver_options,
)
from tfp_bdl.layers._variational import VariationalLayer, carries_kl
from tfp_bdl.sde import Times, as_type


class _LastCall(NamedTuple):
    trace: Any
    key: Tensor
    has_random_steps: bool
    kl: Tensor


class _LastCalls(threading.local):
    """`call` finds the KL along the path that it draws, and leaves it here for the regularizer.

    Each thread has its own, because a distribution strategy runs one layer on several threads.
    """

    def __init__(self) -> None:
        self.of: weakref.WeakKeyDictionary[keras.Layer, _LastCall] = weakref.WeakKeyDictionary()


_last_calls = _LastCalls()


class SDEPaths(NamedTuple):
    """One draw of an `SDEBNN` through its depth.

    Attributes:
        times: The depths, from 0 to 1: `[times]`.
        activations: The state at each depth, augmented features included: `[times, examples, ...]`.
        weights: For each weight of the dynamics, its value at each depth: `[times, ...]`.
    """

    times: Tensor
    activations: Tensor
    weights: list[Tensor]

    def __repr__(self) -> str:
        return (
            f"<SDEPaths at {self.times.shape[0]} depths: activations of shape "
            f"{tuple(self.activations.shape)}, and {len(self.weights)} weight tensors>"
        )


def _solver_setting(name: str, meaning: str) -> property:
    def refuse(layer: Any, value: Any) -> None:
        raise AttributeError(
            f"`{name}` cannot be set, because functions that are already traced would ignore it. "
            f"Use `model = tfp_bdl.layers.with_solver(model, {name}={value!r})`."
        )

    doc = f"{meaning} Only `with_solver` changes it."
    return property(lambda layer: layer._solver[name], refuse, doc=doc)  # noqa: SLF001


@keras.saving.register_keras_serializable("tfp_bdl.layers")
class SDEBNN(VariationalLayer):
    """Turns a small Keras model into a Bayesian block of continuous depth.

    From depth t = 0 to 1 the activations h, which start as the inputs, and the model's weights w,
    which start at their learned values, follow

        dh = dynamics(h, t; w) dt
        dw = (-w + drift(w, t)) dt + sigma dB.

    The prior is the same process without `drift`. With u = drift / sigma, the KL between the two is
    the mean integral of |u|^2 / 2 dt, and the layer adds `kl_weight * KL / num_data` to the loss.
    Each forward pass draws one path for its whole batch, whatever `training` is, so predict with
    `Posterior.from_model`.

    The outputs have the inputs' shape, with `augment` more along the last axis. A solve that fails
    raises an error; under XLA or `jax.jit`, which cannot, the loss and the failed examples' outputs
    are NaN.

    Xu, Chen, Li & Duvenaud 2022, [Infinitely Deep Bayesian Neural Networks with Stochastic
    Differential Equations](https://arxiv.org/abs/2102.06559).

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> x = np.linspace(-1, 1, 5)[:, np.newaxis]
    >>> dynamics = bdl.layers.dense_dynamics(3, units=[8])  # One feature, and two of padding.
    >>> block = bdl.layers.SDEBNN(dynamics, num_data=len(x), augment=2, num_steps=4)
    >>> model = keras.Sequential([keras.Input((1,)), block, keras.layers.Dense(1)])
    >>> model.compile("adam", bdl.likelihoods.Normal(0.1))  # Ready for `fit`.
    >>> tuple(block.paths(x, times=[0, 0.5, 1], seed=0).activations.shape)
    (3, 5, 3)
    >>> float(block.kl())  # The posterior starts as the prior.
    0.0

    Args:
        dynamics: A model or layer from a state to a tensor of the state's shape, such as
            `dense_dynamics`. If it has two inputs, the second is the time, with a row per example.
            It runs with `training=False`.
        num_data: The number of training examples.
        sigma: The weights' diffusion. 0 gives the same network with no noise and no KL.
        num_steps: The number of fixed steps of the solver. `with_solver` changes it after training.
        random_steps: Whether each training pass takes a random grid of fixed steps, of between
            half and twice `num_steps`. A network that is trained on one grid learns that grid's
            errors, and gets worse when it is solved more accurately. Other passes take `num_steps`
            equal steps.
        augment: How many zero features or channels to append to the inputs, and so to the outputs.
            Without any, a block on one feature can only be monotone.
        gradient: How the solve is differentiated. `"backprop"` is exact, and its memory grows with
            the steps. The other two need constant memory: `"adjoint"` is approximate, and
            `"reversible"` is exact and uses the reversible Heun method.
        kl_estimator: `"standard"` is the integral above, whose gradient stays noisy at the true
            posterior. `"full"` adds the Ito integral of u dB, whose mean is zero, and is the
            noisiest. `"stl"` (sticking the landing) adds that integral with the drift's parameters
            held fixed, so that the noise at the true posterior vanishes as the steps shrink. With
            the last two, a logged KL can be negative. Adaptive steps always use `"standard"`,
            because they look ahead at dB, which would bias the Ito integral.
        kl_weight: The factor on the KL; 1 gives the ELBO. It can be set at any time, or scheduled
            with `callbacks.KLAnnealing`.
        drift: The hidden widths of the drift network; or your own model of `(weights, time)`, where
            `weights` is `[1, number of weights]`.
        standardize: Whether `drift` reads (w - w(0) exp(-t)) / sigma and returns u. The noise is
            small beside the weights themselves, so a drift that reads w seldom learns to counter
            it. A standardised drift does, and the posterior then narrows where there are data.
        method: `"euler"`, `"shark"` or `"reversible_heun"`. By default Euler; ShARK if the steps
            are adaptive; and reversible Heun for `gradient="reversible"`.
        rtol: The relative tolerance. With this or `atol` the steps are adaptive, and `num_steps` is
            not used.
        atol: The absolute tolerance. Each of the two defaults to the other.
        max_steps: How many adaptive steps may be tried; 4,096 by default. Fixed steps ignore it.
        seed: The seed of the paths and of the drift network's initial weights.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype` and `trainable`.

    Raises:
        ValueError: If `dynamics` or `drift` holds BatchNorm, a random layer or an activity
            regularizer, or does not keep its input's shape; or inside a `keras.RematScope`.
    """

    meaning_of_nan = (
        "The model's outputs are NaN, as they are when an SDEBNN's solve fails in a compiled "
        "function. Its adaptive steps may have run out: raise `max_steps`, `rtol` or `atol` with "
        "`with_solver`. Or its state overflowed: take more steps, and check that its weights are "
        "finite. Calling the model itself on a batch gives the solver's own error."
    )

    num_steps = _solver_setting("num_steps", "The number of fixed steps, unused with a tolerance.")
    method = _solver_setting("method", "The solver's method, or None for the default.")
    gradient = _solver_setting("gradient", "How the solve is differentiated.")
    rtol = _solver_setting("rtol", "The relative tolerance of adaptive steps, or None.")
    atol = _solver_setting("atol", "The absolute tolerance of adaptive steps, or None.")
    max_steps = _solver_setting("max_steps", "The limit on adaptive steps, or None for 4,096.")

    def __init__(
        self,
        dynamics: keras.Layer,
        *,
        num_data: int,
        sigma: float = 0.1,
        num_steps: int = 20,
        random_steps: bool = True,
        augment: int = 0,
        gradient: str = "backprop",
        kl_estimator: str = "stl",
        kl_weight: float = 1.0,
        drift: Sequence[int] | keras.Layer = (32,),
        standardize: bool = False,
        method: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        max_steps: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_data=num_data, kl_weight=kl_weight, seed=seed, **kwargs)
        if keras_internals.is_rematerialized(self):
            raise ValueError(
                "An SDEBNN layer must not be made in a `keras.RematScope`, whose backward pass "
                'would draw another path. `gradient="reversible"` saves that memory.'
            )
        check_layers("dynamics", dynamics)
        self.dynamics = dynamics
        self.drift = drift if isinstance(drift, keras.Layer) else self._bottleneck(drift)
        self._sigma = checks.non_negative("sigma", sigma)
        self._augment = checks.integer("augment", augment, minimum=0)
        self._kl_estimator = checks.one_of("kl_estimator", kl_estimator, ESTIMATORS)
        self._standardize, self._random_steps = bool(standardize), bool(random_steps)
        tolerances = {"rtol": rtol, "atol": atol, "max_steps": max_steps}
        self._set_solver(num_steps=num_steps, method=method, gradient=gradient, **tolerances)
        self.input_spec = keras.InputSpec(min_ndim=2)
        if not self.trainable:
            self.dynamics.trainable = self.drift.trainable = False

    @property
    def sigma(self) -> float:
        """The weights' diffusion."""
        return self._sigma

    @property
    def random_steps(self) -> bool:
        """Whether training passes take random grids of steps."""
        return self._random_steps

    @property
    def augment(self) -> int:
        """How many zero features or channels are appended to the inputs."""
        return self._augment

    @property
    def kl_estimator(self) -> str:
        """`"standard"`, `"full"` or `"stl"`, as given; adaptive steps always use the first."""
        return self._kl_estimator

    def build(self, input_shape: Shape) -> None:
        shape, dtype = self.compute_output_shape(input_shape), self._state_dtype()
        dynamics = VectorField("dynamics", self.dynamics, shape, dtype)
        size = sum(int(np.prod(variable.shape)) for variable in dynamics.variables)
        drift = VectorField("drift", self.drift, (1, size), dtype)
        self._process = Process(dynamics, drift, dtype, self._standardize)
        if taken := [v.path for v in drift.variables if carries_kl(v)]:
            raise ValueError(checks.message("drift", "used by one layer only", taken[0]))
        self._build_state(drift.variables)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        *others, last = input_shape
        return (*others, last and last + self.augment)

    @compiling.without_autograph
    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if (key := self._held_key()) is not None:
            solution = self._solve(inputs, key, "standard")
        else:
            self._require_trainable_drift()
            trace = compiling.current_trace()
            key = self._key_of_pass(trace)  # A shared layer's calls have one path.
            is_random = bool(training and self.trainable and self.random_steps)
            solution = self._solve(inputs, key, self.kl_estimator, is_random=is_random)
            _last_calls.of[self] = _LastCall(trace, key, is_random, solution.kl)
        return ops.cast(ops.squeeze(solution.activations, 0), self.compute_dtype)

    @compiling.without_autograph
    def paths(
        self, inputs: TensorLike, *, times: TensorLike | None = None, seed: TensorLike | None = None
    ) -> SDEPaths:
        """Returns one draw's activations and weights at several depths. The layer is unchanged.

        Args:
            inputs: A batch of this layer's inputs, which need not be the model's.
            times: The depths to report, rising within [0, 1]. By default 0 and the ends of
                `num_steps` equal steps.
            seed: The seed of the path: an integer or a pair of integers, which may be a tensor.
                With None, every call draws a new path.

        Returns:
            The activations and the weights at each of the times.
        """
        self._require_built()
        times = np.linspace(0, 1, self.num_steps + 1) if times is None else times
        solution = self._solve(inputs, seed, "standard", times)
        weights = self._process.layout.split(solution.weights)
        return SDEPaths(solution.times, solution.activations, weights)

    @compiling.without_autograph
    def kl(self, *, seed: TensorLike | None = None) -> Tensor:
        """KL(posterior || prior), estimated from one path of the weights. It needs no data.

        Args:
            seed: The seed of the path: an integer or a pair of integers, which may be a tensor.
                With None, every call draws a new path.

        Returns:
            A scalar in nats, neither divided by `num_data` nor multiplied by `kl_weight`.
        """
        self._require_built()
        return self._log.watch_use(self._solve(None, seed, self.kl_estimator).kl)

    def get_config(self) -> dict[str, Any]:
        own: dict[str, Any] = {
            "dynamics": keras.saving.serialize_keras_object(self.dynamics),
            "drift": keras.saving.serialize_keras_object(self.drift),
            "sigma": self.sigma,
            "augment": self.augment,
            "kl_estimator": self.kl_estimator,
            "random_steps": self.random_steps,
        }
        if self._standardize:  # Stored backups compare configs, and older ones lack this key.
            own["standardize"] = True
        return super().get_config() | own | dict(self._solver)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        load = keras.saving.deserialize_keras_object
        config = {"random_steps": False} | config  # What a file without this key was trained with.
        return cls(**config | {name: load(config[name]) for name in ("dynamics", "drift")})

    def _bottleneck(self, units: Any) -> BottleneckDrift:
        if not isinstance(units, Sequence) or isinstance(units, str):
            raise TypeError(checks.message("drift", "a sequence of widths, or a model", units))
        units = [checks.integer("drift", width) for width in units]
        return BottleneckDrift(units, self.seed, dtype=self._state_dtype(), name="drift")

    def _state_dtype(self) -> str:
        """Half precision would round away the small steps that the solver adds up."""
        return "float64" if self.variable_dtype == "float64" else "float32"

    def _set_solver(self, **settings: Any) -> None:
        self._options = solver_options(**settings)
        self._solver = settings | {"num_steps": int(settings["num_steps"])}

    def _solve(
        self, inputs: Any, seed: Any, estimator: str, times: Any = None, *, is_random: bool = False
    ) -> Solution:
        options = dataclasses.replace(self._options, is_random=is_random)
        times = Times.checked(0.0, 1.0, times, "times")
        if inputs is not None:
            inputs = as_type(inputs, self._process.dtype)
            if self.augment:
                inputs = ops.pad(inputs, [[0, 0]] * (inputs.ndim - 1) + [[0, self.augment]])
        return self._process.solve(inputs, self.sigma, estimator, options, times, seed)

    @property
    def _trains_posterior(self) -> bool:
        return bool(self.sigma) and super()._trains_posterior

    def _random_weights(self) -> list[keras.Variable]:
        return self.dynamics.weights

    def _kl_of_step(self) -> Tensor:
        """The KL of the last call; or, where that is out of reach, of its path solved again."""
        last = _last_calls.of.get(self)
        if last and last.trace == compiling.current_trace():
            # A function that is already traced calls the layer without running `call`. An eager
            # call's KL is therefore out of date if the layer has drawn another key since.
            is_current = ops.all(last.key == self._last_key())
            if not ops.has_value(is_current) or is_current:
                return last.kl
        elif last and compiling.is_in_control_flow_of(last.trace, compiling.current_trace()):
            raise ValueError(
                f"The SDEBNN layer {self.name!r} must not be trained inside a `tf.while_loop`, a "
                "`tf.cond` or a recurrent cell, where each call would draw other weights. Use a "
                "Python loop, `unroll=True`, or fold the loop's axis into the batch."
            )
        is_random = bool(last and last.has_random_steps)
        return self._solve(None, self._last_key(), self.kl_estimator, is_random=is_random).kl

    def _shown_arguments(self) -> dict[str, Any]:
        return {"drift": self.drift.units} if isinstance(self.drift, BottleneckDrift) else {}

    def _require_trainable_drift(self) -> None:
        """The KL is a regularizer of the drift's weights, so it is lost if they are all frozen."""
        if self.sigma and self.dynamics.trainable_weights and not self.drift.trainable_weights:
            raise ValueError(
                f"The `drift` of {self.name!r} must not be frozen while its `dynamics` train, or "
                "the loss would lose the KL. Freeze the whole layer, or only the dynamics."
            )


def with_solver(
    model: keras.Layer,
    *,
    num_steps: int | EllipsisType = ...,
    rtol: float | EllipsisType | None = ...,
    atol: float | EllipsisType | None = ...,
    max_steps: int | EllipsisType | None = ...,
    method: str | EllipsisType | None = ...,
    gradient: str | EllipsisType = ...,
) -> keras.Layer:
    """Copies a model with other solver settings in its `SDEBNN` layers, to trade time for accuracy.

    A setting that is left at `...` stays as it is in each layer, with one exception: giving
    `num_steps`, `rtol` or `atol` drops the old tolerances. The model, and any `Posterior` drawn
    from it, do not change.

    Args:
        model: A built model or layer that Keras can rebuild from its config.
        num_steps: The number of fixed steps.
        rtol: The relative tolerance. With this or `atol` the steps are adaptive.
        atol: The absolute tolerance. Each of the two defaults to the other.
        max_steps: How many adaptive steps may be tried; None is 4,096.
        method: `"euler"`, `"shark"` or `"reversible_heun"`; None is `SDEBNN`'s default.
        gradient: `"backprop"`, `"adjoint"` or `"reversible"`.

    Returns:
        The copy, with the model's weights. If the model is compiled, the copy is compiled with the
            same loss, but with no optimizer or metrics.

    Raises:
        ValueError: If the model has no `SDEBNN` layer or cannot be rebuilt, or the settings
            conflict, as Euler's method and a tolerance do.
    """
    given: dict[str, Any] = {"num_steps": num_steps, "method": method, "gradient": gradient}
    given |= {"rtol": rtol, "atol": atol, "max_steps": max_steps}
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not ...}
    if not isinstance(model, keras.Layer) or not model.built or not _blocks(model):
        raise ValueError(checks.message("model", "a built model with an SDEBNN layer", model))
    if settings.keys() & {"num_steps", "rtol", "atol"}:
        settings = {"rtol": None, "atol": None} | settings
    try:
        copy = copy_model(model)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            "`model` must be one that Keras can rebuild from its config. Otherwise build it again "
            "with the new settings, and call `new.set_weights(model.get_weights())`. "
            f"{error} Received: model={model!r}"
        ) from error
    for layer in _blocks(copy):
        layer._set_solver(**dict(layer._solver) | settings)  # noqa: SLF001
    if getattr(model, "compiled", False):
        weights = keras_internals.loss_weights(model)
        copy.compile(None, model.loss, loss_weights=weights, jit_compile=model.jit_compile)
    return copy


def _blocks(model: keras.Layer) -> list[SDEBNN]:
    return [layer for layer in keras_internals.all_layers(model) if isinstance(layer, SDEBNN)]
