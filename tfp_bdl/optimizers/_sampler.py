"""What every sampling optimizer has: the prior, the temperature, the noise and saving."""

import math
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np

from tfp_bdl import priors, schedules
from tfp_bdl._backend import compiling, noise, ops, replicas, saved_variables
from tfp_bdl._base import LearningRate, Tensor, TensorLike, checks
from tfp_bdl._chain import KineticEnergy, check_can_sample
from tfp_bdl._keras import fitting, probes
from tfp_bdl._model import with_prior
from tfp_bdl._rules import Cycles, Stages, Step
from tfp_bdl.optimizers._rule_optimizer import Gradients, RuleOptimizer, Variables

# MERGED _short_batches:
# Counting a short batch by its rows, as a step that is shorter in time by as much.
#
# Its mean gradient is unbiased, but so noisy that one leftover row, given a whole step, heats the
# chain several times over. Scaling the gradient alone would let the prior and the noise outweigh
# the data. A share of the whole step leaves the balance of all three as it is.


_RUN_OF_A_NEW_SIZE = 5  # After so many batches of one size, that is the size of a whole one.


class BatchShare:
    """Follows the batches' sizes. It is not a part of the optimizer's saved state.

    Attributes:
        latest: The latest batch's rows, as a share of the most that a batch has had.
        carried: Its variables that the optimizer must list among its own.
    """

    def __init__(self) -> None:
        self.latest, self._most_rows = _scalar(1, "batch_share"), _scalar(0, "most_rows")
        self._last_rows, self._run = _scalar(0, "last_rows"), _scalar(0, "run")
        self.carried = compiling.to_carry(
            [self.latest, self._most_rows, self._last_rows, self._run]
        )

    @property
    def batch_size(self) -> int | None:
        return round(float(self._most_rows.numpy())) or None

    def reset(self, batch_size: int | None) -> None:
        """Forgets earlier batches. A run that resumes at a short one needs `batch_size`."""
        self._most_rows.assign(batch_size or 0)

    def observe(self) -> None:
        """Called in a step. Where the batch cannot be seen, as in a user's loop, it is whole."""
        share = ops.ones([])
        if (inputs := fitting.batch_of_any_step()) is not None:
            rows = ops.cast(ops.dynamic_shape(inputs)[0], "float32")
            # A TPU runs one program, on equal shares, for all replicas.
            rows = rows * replicas.count() if compiling.is_in_xla() else replicas.total(rows)
            run = ops.where(ops.equal(rows, self._last_rows.value), self._run.value + 1, 1)
            most = ops.where(
                run < _RUN_OF_A_NEW_SIZE, ops.maximum(rows, self._most_rows.value), rows
            )
            self._most_rows.assign(most)
            self._last_rows.assign(rows)
            self._run.assign(run)
            share = ops.where(rows > 0, rows / most, share)
        self.latest.assign(share)


def part_of_step(
    share: Tensor, before: Any, draw: Tensor, update: Callable[[Tensor], Any]
) -> tuple[Tensor, Any]:
    """The displacement and the state after `share` of the step that `update(draw)` takes."""
    displacement, after = update(draw / ops.sqrt(share))  # Noise grows as the root of the time.

    def blend(old: Tensor, new: Tensor) -> Tensor:
        return ops.where((share < 1) & (old != new), old + share * (new - old), new)

    return share * displacement, type(after)(*map(blend, before, after))


def _scalar(value: float, name: str) -> keras.Variable:
    options = {"trainable": False, "autocast": False, "aggregation": "only_first_replica"}
    scalar = keras.Variable(keras.initializers.Constant(value), (), "float32", name=name, **options)
    scalar.is_transient = True
    return scalar


# MERGED _sampler


_CHANGE_THE_TARGET = {
    "weight_decay": "use `prior` instead",
    "use_ema": "average predictions with a `Posterior` instead",
    "clipnorm": "lower `learning_rate` instead",
    "clipvalue": "lower `learning_rate` instead",
    "global_clipnorm": "lower `learning_rate` instead",
    "gradient_accumulation_steps": "use the small batches as they are, at a lower `learning_rate`",
}

# A whole step needs no blending, and at temperature 0 no noise, but each saving takes a code path.
# For a variable with fewer elements than this, compiling those costs more than it saves.
_SIZE_WORTH_SKIPPING = 2**14


class Sampler(RuleOptimizer):
    """Base class of the optimizers whose weights sample a posterior instead of converging.

    The target is `(likelihood * prior) ** (1 / temperature)`, given a loss that is the batch mean
    of each example's negative log-likelihood. The noise is a function of the seed, the variable
    and the step alone. In `fit`, a short batch takes a step that is shorter by as much. Variables
    must be float32 or float64, with no constraint. If the weights are not finite as `fit` ends, it
    raises `FloatingPointError`.

    The class is public for `isinstance`. What a subclass overrides is private, and can change.

    Args:
        learning_rate: As for `keras.optimizers.SGD`: a positive number or a schedule. With
            `schedules.Cyclical` the exploration stages run at temperature 0.
        num_data: The number of training examples.
        prior: A `priors.Prior` for every variable, a dict from regular expressions on their paths
            to priors, or None to leave it to the model's regularizers. If left out it is
            `Normal(1.0)`, and a model with a regularizer is refused.
        temperature: 1 samples the Bayesian posterior, less a colder one, and 0 only optimises.
        seed: Sets the noise. None draws one, under `keras.utils.set_random_seed`.
        **kwargs: Keras's `name` and `loss_scale_factor`. Weight decay, clipping, EMA and gradient
            accumulation would change the target, and are refused.
    """

    _advice: ClassVar[str] = "lower `learning_rate` (the schedule's `peak`)"  # If it diverges.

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
        self._saved_priors: list[Any] | None = None
        self._temperature = self._add_setting(
            "temperature", checks.non_negative("temperature", temperature), keras.config.floatx()
        )
        self._has_given_seed = seed is not None
        self._seed = self._add_setting("seed", checks.seed(seed), compiling.WORDS)
        self._batch_share = BatchShare()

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
        self._priors = self._resolve_priors(variables)
        identities = [id(prior) for prior in self._priors]
        self._first_with_same_prior = [identities.index(identity) for identity in identities]
        self._shapes = [list(variable.shape) for variable in variables]
        super().build(variables)

    @compiling.as_written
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
            fitting.recover(fit)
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
            # The patterns match layers' names, and automatic names can change on loading. So each
            # variable's prior is saved too, with its shape.
            config["matched_priors"] = [
                [list(shape), priors.serialize(prior)]
                for shape, prior in zip(self._shapes, self._priors, strict=True)
            ]
        return config

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Self:
        config = {**config, "prior": priors.deserialize(config["prior"], custom_objects)}
        matched = config.pop("matched_priors", None)
        sampler = super().from_config(config, custom_objects)
        if matched is not None:
            sampler._saved_priors = [  # noqa: SLF001
                [shape, priors.deserialize(prior, custom_objects)] for shape, prior in matched
            ]
        return sampler

    @property
    def _schedule(self) -> LearningRate | None:
        """What sets the step size; None if the rule does."""
        return self._learning_rate

    @property
    def _needs_length(self) -> bool:
        """Whether it waits for `_set_length`."""
        return False

    def _set_length(self, steps: int) -> None:
        raise NotImplementedError

    def _carry_on(self, saved: Mapping[str, Any], *, has_stepped: bool) -> None:
        """Takes from the config of a saved run what the constructor's arguments left open."""

    def _stages(self) -> Stages:
        return self._rule.stages(schedules.cycles_of(self._schedule))

    def _variables_and_priors(self) -> list[tuple[keras.Variable, priors.Prior | None]]:
        return list(zip(self._trainable_variables, self._priors, strict=True))

    def _kinetic_energies(self) -> list[KineticEnergy]:
        """One for each variable after the latest step, if the rule has a velocity."""
        return []

    def _check_batch_size(self, batch_size: float) -> None:
        """Warns if the settings do not suit batches of this size."""

    def _inputs_of_update(self, position: int) -> tuple[Hashable, Sequence[Any]]:
        tag = self._first_with_same_prior[position], schedules.cycles_of(self._schedule)
        return tag, (position, self._seed, self._temperature, self._batch_share.latest)

    def _update(
        self,
        tag: tuple[int, Cycles | None],
        variable: Any,
        slots: list[Any],
        loss_gradient: Tensor,
        iterations: Tensor,
        learning_rate: Tensor,
        position: Tensor,
        seed: Tensor,
        temperature: Tensor,
        share: Tensor,
    ) -> None:
        prior, cycles, dtype = self._priors[tag[0]], tag[1], variable.dtype
        share = ops.cast(
            ops.where(temperature > 0, share, 1), dtype
        )  # At 0 it is Keras's optimizer.
        temperature = ops.cast(temperature, dtype) / self.num_data
        step = Step(iterations, ops.cast(learning_rate, dtype), temperature, cycles)
        step, key = step.cold_while_exploring(), noise.make_key(seed, "sampler", position)

        def move(*, has_noise: bool = True, is_whole: bool = True) -> Any:
            weights, state = ops.convert(variable), self._read(slots)
            actual = self._rule.actual_temperature(state, step)
            gradient = with_prior(loss_gradient, prior, weights, actual, self.num_data)
            draw = noise.normal(variable.shape, key, step.index, dtype) if has_noise else None

            def update(draw: Tensor | None) -> Any:
                return self._rule.update(state, weights, gradient, draw, step)

            return update(draw) if is_whole else part_of_step(share, state, draw, update)

        def partly() -> Any:
            return move(is_whole=False)

        # An accelerator would stop at each branch, and wait for the host to choose.
        if math.prod(variable.shape) < _SIZE_WORTH_SKIPPING or compiling.has_accelerator():
            compiling.write(variable, slots, partly)
            return
        is_short, is_cold = share < 1, step.temperature <= 0
        whole: list[tuple[Any, Any]] = [(~is_short, move)]
        if self._rule.can_skip_noise:
            whole = [
                (~is_short & ~is_cold, move),
                (~is_short & is_cold, lambda: move(has_noise=False)),
            ]
        compiling.write_one_of(variable, slots, [(is_short, partly), *whole])

    def _resolve_priors(self, variables: Sequence[keras.Variable]) -> list[priors.Prior | None]:
        saved = self._saved_priors or []
        if saved and [list(shape) for shape, _ in saved] == [list(v.shape) for v in variables]:
            return [prior for _, prior in saved]
        return priors.resolve(self._prior, variables)

    def _add_setting(self, name: str, value: float, dtype: str) -> keras.Variable:
        """A variable, so that it is saved, shared by all workers, and not frozen by tracing."""
        initializer = keras.initializers.Constant(value)
        return self.add_variable((), initializer, dtype, "only_first_replica", name=name)


def _refuse_changes_to_the_target(options: dict[str, Any]) -> None:
    for name, advice in _CHANGE_THE_TARGET.items():
        if options.get(name):
            rule = f"unset for a sampler, whose target it would change: {advice}"
            raise ValueError(checks.message(name, rule, options[name]))
