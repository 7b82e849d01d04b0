"""The base class of the sampling optimizers: the prior, the temperature, the seed and saving."""

import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np

from tfp_bdl import priors, schedules
from tfp_bdl._backend import compiling, ops, replicas, saved_variables
from tfp_bdl._base import LearningRate, TensorLike, checks, configs
from tfp_bdl._chain import ChainState, KineticEnergy, check_can_sample, has_centres
from tfp_bdl._keras import fitting, keras_internals, probes
from tfp_bdl._rules import Stages
from tfp_bdl.optimizers._rule_optimizer import (
    Gradients,
    RuleOptimizer,
    Variables,
    unwrapped,
)
from tfp_bdl.optimizers._sampling import LOWER_THE_RATE, Sampling
from tfp_bdl.optimizers._update import Scalars, Update

_CHANGE_THE_TARGET = {
    "weight_decay": "use `prior` instead",
    "use_ema": "average predictions with a `Posterior` instead",
    "clipnorm": "lower `learning_rate` instead",
    "clipvalue": "lower `learning_rate` instead",
    "global_clipnorm": "lower `learning_rate` instead",
    "gradient_accumulation_steps": "use the small batches as they are, at a lower `learning_rate`",
}

_RUN_OF_A_NEW_SIZE = 5  # After so many batches of one size, that size counts as a whole batch.


class Sampler(RuleOptimizer):
    """Base class of the optimizers whose weights sample a posterior instead of converging.

    The target is `(likelihood * prior) ** (1 / temperature)`, given a loss that is the batch mean
    of each example's negative log-likelihood. The noise is a function of the seed, the variable
    and the step alone. In `fit`, a batch with half of the usual rows takes half of a step.
    Variables must be float32 or float64, with no constraint. If the weights are not finite when
    `fit` ends, the sampler raises `FloatingPointError`.

    The class is public so that you can use it with `isinstance`. The methods that a subclass
    overrides are private, and can change between releases.

    Args:
        learning_rate: As for `keras.optimizers.SGD`: a positive number or a schedule. With
            `schedules.Cyclical` the exploration stages run at temperature 0.
        num_data: The number of training examples.
        prior: A `priors.Prior` for every variable, a dict from regular expressions on their paths
            to priors, or None to leave it to the model's regularizers. If left out it is
            `Normal(1.0)` for each variable that has no regularizer.
        temperature: At 1 the sampler draws from the Bayesian posterior. A lower value gives a
            narrower, "cold" posterior, and at 0 the sampler only optimises.
        seed: The seed of the noise. If it is None, one is drawn, which
            `keras.utils.set_random_seed` makes repeatable.
        **kwargs: Keras's `name` and `loss_scale_factor`. Weight decay, clipping, EMA and gradient
            accumulation would change the target, and are refused.
    """

    _advice: ClassVar[str] = LOWER_THE_RATE  # What to change if the chain diverges.

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        num_data: int,
        prior: priors.PriorSpec = priors.DEFAULT,
        temperature: float = 1.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        _refuse_changes_to_the_target(kwargs)
        if not callable(learning_rate):
            learning_rate = checks.positive("learning_rate", learning_rate)
        super().__init__(learning_rate=learning_rate, **kwargs)
        self._num_data = checks.integer("num_data", num_data)
        self._prior = priors.check_spec(prior)
        self._saved_priors: list[Any] = []
        self._temperature = self._add_setting(
            "temperature", checks.non_negative("temperature", temperature), keras.config.floatx()
        )
        self._has_given_seed = seed is not None
        self._seed = self._add_setting("seed", checks.seed(seed), compiling.KEY_DTYPE)
        self._batch_share = _BatchShare()

    @property
    def num_data(self) -> int:
        """The number of training examples."""
        return self._num_data

    @property
    def prior(self) -> priors.PriorSpec:
        """The prior as it was given: one, a dict of them, or None."""
        return self._prior

    @property
    def seed(self) -> int:
        """The seed of the noise: the one given, or else the one drawn."""
        return int(self._seed.numpy())

    @property
    def temperature(self) -> float:
        """The target's temperature. It can be set between steps, with no new `compile`."""
        return float(self._temperature.numpy())

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._temperature.assign(checks.non_negative("temperature", value))

    @property
    def variables(self) -> list[keras.Variable]:
        return [*super().variables, *self._batch_share.carried]

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        for variable in variables:
            check_can_sample(variable)
        fitting.require_whole(variables)
        fitting.start_alike(variables)  # A prior may depend on the initial values.
        self._resolve_priors(variables)
        self._shapes = [list(variable.shape) for variable in variables]
        super().build(variables)

    @compiling.without_autograph
    def apply(self, grads: Gradients, trainable_variables: Variables = None) -> None:
        # Keras skips a variable that the loss does not touch, but it must follow its prior.
        if any(g is None for g in grads) and any(g is not None for g in grads):
            if trainable_variables is None:
                variables = self._trainable_variables
            else:
                variables = trainable_variables = list(trainable_variables)
            grads = [
                ops.zeros(variable.shape, variable.dtype) if gradient is None else gradient
                for gradient, variable in zip(grads, variables, strict=True)
            ]
        fitting.note_step()
        self._batch_share.observe()
        super().apply(grads, trainable_variables)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """Raises `FloatingPointError` if the chain has diverged. Keras calls it as `fit` ends."""
        if (fit := probes.running_fit()) and fit.is_failing:  # On JAX it is called even then.
            fitting.refill_variables(fit)
            self._batch_share.reset(None)
            return
        self._batch_share.reset(None)
        if not all(np.isfinite(variable.numpy()).all() for variable in var_list):
            raise FloatingPointError(
                f"The weights are not finite after {int(self.iterations.numpy())} steps. Check the "
                f"data for NaN, and {self._advice}."
            )

    def save_own_variables(self, store: MutableMapping[str, TensorLike]) -> None:
        for number, variable in enumerate(saved_variables(self)):
            store[str(number)] = variable.numpy()

    def load_own_variables(self, store: Mapping[str, TensorLike]) -> None:
        """A seed that was given stays, so that chains from one file of weights differ."""
        if len(store.keys()) != len(saved := saved_variables(self)):
            super().load_own_variables(store)  # It warns that they do not fit.
            return
        values = {id(variable): store[str(number)] for number, variable in enumerate(saved)}
        if (temperature := float(np.asarray(values[id(self._temperature)]))) != self.temperature:
            raise ValueError(
                f"These weights were saved with a sampler at temperature {temperature:.9g}. To "
                "carry its chain on, compile with that one. To start a new chain, load the "
                f"weights before `compile`. Received: temperature={self.temperature:.9g}"
            )
        for variable in saved:
            if variable is not self._seed or not self._has_given_seed:
                variable.assign(values[id(variable)])

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for option in (*_CHANGE_THE_TARGET, "ema_momentum", "ema_overwrite_frequency"):
            del config[option]
        config.update(
            num_data=self.num_data,
            prior=priors.serialize(self._prior),
            temperature=self.temperature,
            seed=self.seed,
        )
        if self.built and isinstance(self._prior, Mapping):
            # The patterns match layers' names, and automatic names can change on loading.
            config["matched_priors"] = self._priors_by_shape()
        return config

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Self:
        config = {**config, "prior": priors.deserialize(config["prior"], custom_objects)}
        matched = config.pop("matched_priors", None)
        sampler = super().from_config(config, custom_objects)
        sampler._keep_priors(matched or [], custom_objects)  # noqa: SLF001
        return sampler

    def __repr__(self) -> str:
        return configs.describe(self, prior=self.prior)

    @property
    def _schedule(self) -> LearningRate | None:
        """What sets the step size; None if the rule finds its own."""
        return self._learning_rate

    def _sampling(self) -> Sampling:
        return Sampling(
            self,
            stages=lambda: self._rule.stages(schedules.cycles_of(self._schedule)),
            num_data=self.num_data,
            advice=self._advice,
            finds_step_sizes=self._schedule is None,
            has_given_seed=self._has_given_seed,
            priors=self._variables_and_priors,
            chain=self._chain_variables,
            kinetic_energies=lambda: self._kinetic_energies() if self.built else [],
            whole_batch_size=self._batch_share.whole_batch_size,
            expect_batches_of=self._batch_share.reset,
        )

    def _variables_and_priors(self) -> list[tuple[keras.Variable, priors.Prior | None]] | None:
        return (
            list(zip(self._trainable_variables, self._priors, strict=True)) if self.built else None
        )

    def _chain_variables(self) -> ChainState:
        weights, states = (
            list(self._trainable_variables),
            [self._state_type(*s) for s in self._slots],
        )
        return ChainState(weights, states, self.iterations, self._seed, self._temperature)

    def _kinetic_energies(self) -> list[KineticEnergy]:
        """The kinetic energy of each variable after the latest step, if the rule has a velocity."""
        return []

    def _backend_apply_gradients(
        self, grads: Gradients, trainable_variables: Sequence[Any]
    ) -> None:
        """Keras's version would trace `AutoSGHMC.learning_rate`, which is slow and not needed.

        All else that it does is for the options that a sampler refuses.
        """
        rate = 0.0 if self._schedule is None else self.learning_rate
        self._backend_update_step(grads, trainable_variables, rate)

    def _complete(
        self, update: Update, scalars: Scalars, positions: tuple[int, ...]
    ) -> tuple[Update, Scalars]:
        own_priors = [self._priors[position] for position in positions]
        update = dataclasses.replace(
            update,
            num_data=self.num_data,
            cycles=schedules.cycles_of(self._schedule),
            # Large variables of one shape share a trace, so their noise stream is an input.
            noise_streams=positions if len(positions) > 1 else None,
            priors=own_priors,
            is_fine_tuning=self._is_fine_tuning,
        )
        temperature, seed, stream = map(ops.convert, (self._temperature, self._seed, positions[0]))
        # At temperature 0 a sampler is Keras's optimizer, which takes whole steps.
        share = ops.where(temperature > 0, self._batch_share.latest.value, 1)
        scalars = scalars._replace(temperature=temperature, seed=seed)
        return update, scalars._replace(noise_stream=stream, share=share)

    def _resolve_priors(self, variables: Sequence[keras.Variable]) -> None:
        saved = self._saved_priors
        if saved and [list(shape) for shape, _ in saved] == [list(v.shape) for v in variables]:
            self._priors = [prior for _, prior in saved]
        else:
            self._priors = self._new_priors(variables)
        self._is_fine_tuning = has_centres(self._priors)  # It reads weights, so not at each step.

    def _new_priors(self, variables: Sequence[keras.Variable]) -> list[priors.Prior | None]:
        return priors.resolve(self._prior, variables)

    def _priors_by_shape(self) -> list[Any]:
        """Each variable's shape and prior, as JSON."""
        pairs = zip(self._shapes, self._priors, strict=True) if self.built else self._saved_priors
        return [[list(shape), priors.serialize(prior)] for shape, prior in pairs]

    def _keep_priors(self, by_shape: list[Any], custom_objects: Any = None) -> None:
        """Takes the result of `_priors_by_shape`, for variables of those shapes."""
        self._saved_priors = [[s, priors.deserialize(each, custom_objects)] for s, each in by_shape]

    def _add_setting(self, name: str, value: float, dtype: str) -> keras.Variable:
        """A variable, so that it is saved, shared by all workers, and not frozen by tracing."""
        initializer = keras.initializers.Constant(value)
        return self.add_variable((), initializer, dtype, "only_first_replica", name=name)


def sampling_of(optimizer: keras.Optimizer) -> Sampling:
    """What other rooms need to know of any optimizer, also inside a `LossScaleOptimizer`."""
    inner = unwrapped(optimizer)
    if isinstance(inner, Sampler):
        sampling = inner._sampling()  # noqa: SLF001
    else:
        source = keras_internals.learning_rate_source
        sampling = Sampling(inner, stages=lambda: Stages(schedules.cycles_of(source(inner))))
    return sampling if inner is optimizer else dataclasses.replace(sampling, wrapper=optimizer)


class _BatchShare:
    """Tracks the batches' sizes, to tell a short batch from a whole one. It is not saved.

    Attributes:
        latest: The latest batch's rows, as a share of the rows of a whole batch.
        carried: Its variables that the optimizer must list among its own.
    """

    def __init__(self) -> None:
        self.latest, self._most_rows = _scalar(1, "batch_share"), _scalar(0, "most_rows")
        self._last_rows, self._run = _scalar(0, "last_rows"), _scalar(0, "run")
        self.carried = compiling.variables_to_list(
            [self.latest, self._most_rows, self._last_rows, self._run]
        )

    def whole_batch_size(self) -> int | None:
        return round(float(self._most_rows.numpy())) or None

    def reset(self, batch_size: int | None) -> None:
        """Forgets earlier batches. A run that resumes at a short batch needs `batch_size`."""
        self._most_rows.assign(batch_size or 0)

    def observe(self) -> None:
        """Runs in each step. A batch that cannot be seen, as in a user's loop, counts as whole."""
        share = ops.ones([])
        if (inputs := fitting.batch_of_any_step()) is not None:
            rows = ops.cast(ops.dynamic_shape(inputs)[0], "float32")
            # A TPU runs one program, on equal shares, for all replicas.
            rows = rows * replicas.count() if compiling.is_in_xla() else replicas.all_sum(rows)
            run = ops.where(ops.equal(rows, self._last_rows.value), self._run.value + 1, 1)
            most = ops.where(
                run < _RUN_OF_A_NEW_SIZE, ops.maximum(rows, self._most_rows.value), rows
            )
            self._most_rows.assign(most)
            self._last_rows.assign(rows)
            self._run.assign(run)
            share = ops.where(rows > 0, rows / most, share)
        self.latest.assign(share)


def _scalar(value: float, name: str) -> keras.Variable:
    options = {"trainable": False, "autocast": False, "aggregation": "only_first_replica"}
    scalar = keras.Variable(keras.initializers.Constant(value), (), "float32", name=name, **options)
    scalar.is_transient = True
    return scalar


def _refuse_changes_to_the_target(options: dict[str, Any]) -> None:
    for name, advice in _CHANGE_THE_TARGET.items():
        if options.get(name):
            rule = f"unset for a sampler, whose target it would change: {advice}"
            raise ValueError(checks.message(name, rule, options[name]))
