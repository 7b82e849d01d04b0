"""`AutoSGHMC`, the Keras optimizer that finds its own step sizes."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import ops, path_of, saved_variables
from tfp_bdl._base import LearningRate, Tensor, TensorLike, checks
from tfp_bdl._chain import KineticEnergy, kinetic_energy
from tfp_bdl._rules import (
    FIRST_STEP_SIZE,
    AdaptiveHamiltonian,
    AdaptiveState,
    Automatic,
    Stages,
    Step,
)
from tfp_bdl._store import migrations
from tfp_bdl.optimizers._sampler import Sampler
from tfp_bdl.optimizers._sampling import Sampling
from tfp_bdl.optimizers._update import Scalars, Update

_NO_LEARNING_RATE = "left out, since `AutoSGHMC` finds its own; `SGHMC` takes one"
# This key is part of the saved format: it tells a config from one of version 0.1.
_PER_WEIGHT = "per_weight"


@keras.saving.register_keras_serializable("tfp_bdl.optimizers")
class AutoSGHMC(Sampler):
    """SGHMC that finds a step size for each weight. It is the sampler behind `tfp_bdl.sample`.

    Each cycle first optimises, with large steps that adapt and shrink. Then each weight takes the
    step size at which minibatch noise adds no more than `tolerance` to its temperature, and the
    chain samples. The first fifth of that stage is burn-in, in which a collector takes no sample.
    After that a step size changes only to shrink, if the chain would blow up. A step is

        k  = p - sqrt(h) g
        p <- m k + sqrt((1 - m^2) T / N) xi
        w <- w + sqrt(h) (k + p) / 2

    Here g is the gradient of the mean loss minus `log prior / N`, N is `num_data`, T the
    temperature and xi standard normal noise. h is the weight's step size, and m is `momentum`.
    It keeps four slots: p, the last g, its mean squared change, and the starting weights.

    The step sizes' adaptation is this package's own. The dynamics follow
    Chen, Fox & Guestrin 2014, [Stochastic Gradient Hamiltonian Monte
    Carlo](https://arxiv.org/abs/1402.4102). The cycles follow
    Zhang et al. 2020, [Cyclical Stochastic Gradient MCMC for Bayesian Deep
    Learning](https://arxiv.org/abs/1902.03932).

    The posterior of a line's slope. Give a network 30,000 steps or more if you can.

    >>> import keras, numpy as np, tfp_bdl as bdl
    >>> x, noise = np.random.default_rng(7).normal(size=(2, 100, 1))
    >>> data = bdl.batches(x, 2 * x + noise, batch_size=50, seed=0).repeat()
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> sampler = bdl.optimizers.AutoSGHMC(num_data=100, seed=0)
    >>> model.compile(sampler, bdl.likelihoods.Normal(1.0), steps_per_execution=20)
    >>> collector = bdl.callbacks.SampleCollector(every=20)
    >>> _ = model.fit(data, steps_per_epoch=2000, callbacks=[collector], shuffle=False, verbose=0)
    >>> slope = collector.posterior.predict(np.ones((1, 1)), verbose=0)
    >>> print(f"{slope.mean().item():.1f} +- {slope.epistemic().item() ** 0.5:.1f}")
    2.0 +- 0.1

    Args:
        num_data: The number of training examples.
        steps: The length of the run; a longer one adds cycles. By default it is that of the first
            `fit`, which must then have a `callbacks.SampleCollector`.
        prior: A `priors.Prior` for every variable, a dict from regular expressions on their paths
            to priors, or None to leave it to the model's regularizers. If left out it is
            `Normal(1.0)`, and a model with a regularizer is refused. `priors.Hierarchical()`
            infers each variable's scale.
        temperature: At 1 the sampler draws from the Bayesian posterior. A lower value gives a
            narrower, "cold" posterior, and at 0 the sampler only optimises.
        cycles: The number of cycles, each of at least 20 steps. By default there is one for every
            5,000 steps, or for every `num_data / 2` steps if that is more.
        exploration: The share of each cycle that explores and adapts, in (0, 1).
        tolerance: The share by which minibatch noise may raise a weight's temperature while
            sampling. Lower is more exact, and mixes more slowly.
        excess_loss: How far the first, largest steps of a cycle may raise the loss, in nats per
            example. Raise it for models with many outputs per example, and lower it to stay near
            pretrained weights.
        restart: From the second cycle on, each begins this share of the way back to the starting
            weights, so that cycles find different solutions. In [0, 1].
        momentum: In [0, 1).
        full_batch: Set it only if the gradient has no noise: each batch is all the data, and the
            model has no random layer such as Dropout. The chain then samples with less friction,
            and mixes faster. With any noise the samples would be spread far too widely.
        seed: The seed of the noise. If it is None, one is drawn, which
            `keras.utils.set_random_seed` makes repeatable.
        **kwargs: Keras's `name` and `loss_scale_factor`. It takes no `learning_rate`. Weight decay,
            clipping, EMA and gradient accumulation would change the target, and are refused.
    """

    _rule: AdaptiveHamiltonian
    _advice = "lower `excess_loss` and `tolerance`"

    def __init__(
        self,
        *,
        num_data: int,
        steps: int | None = None,
        prior: priors.PriorSpec = priors.DEFAULT,
        temperature: float = 1.0,
        cycles: int | None = None,
        exploration: float = 0.7,
        tolerance: float = 0.05,
        excess_loss: float = 0.2,
        restart: float = 0.3,
        momentum: float = 0.98,
        full_batch: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if "learning_rate" in kwargs:
            raise TypeError(
                checks.message("learning_rate", _NO_LEARNING_RATE, kwargs["learning_rate"])
            )
        settings = Automatic(
            num_data,
            steps,
            cycles,
            exploration,
            tolerance,
            excess_loss,
            restart,
            momentum,
            full_batch,
        ).checked()
        # Keras needs a learning rate. Given a number it would add a variable, which saved
        # optimizers do not have; given a function it adds none.
        super().__init__(
            _set_by_the_rule,
            num_data=num_data,
            prior=prior,
            temperature=temperature,
            seed=seed,
            **kwargs,
        )
        self._given_settings = self._settings = settings

    @property
    def step_sizes(self) -> dict[str, float]:
        """The geometric mean of each variable's latest step sizes, by the variable's path.

        They are on the scale of SGD's learning rate.
        """
        sizes = np.asarray(self._latest_step_sizes()).tolist() if self.built else []
        return dict(zip(map(path_of, self._trainable_variables), sizes, strict=True))

    @property
    def learning_rate(self) -> Tensor:
        """The geometric mean of `step_sizes` over the weights. It cannot be set."""
        if not self.built:
            return ops.cast(FIRST_STEP_SIZE, "float32")
        shares = np.divide(self._rule.sizes, sum(self._rule.sizes))
        return ops.exp(ops.sum(ops.log(self._latest_step_sizes()) * shares))

    @learning_rate.setter
    def learning_rate(self, value: LearningRate) -> None:
        raise TypeError(checks.message("learning_rate", _NO_LEARNING_RATE, value))

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            self._rule = self._rule_for(variables)
            super().build(variables)

    def load_own_variables(self, store: Mapping[str, TensorLike]) -> None:
        # Version 0.1 saved one more variable for each of the model's.
        if self.built and len(store.keys()) == len(saved_variables(self)) + len(self._slots):
            values = [np.asarray(store[str(number)]) for number in range(len(store.keys()))]
            values = migrations.upgrade_auto_sghmc(values, len(self._slots), self._settings)
            store = {str(number): value for number, value in enumerate(values)}
        super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | self._settings._asdict()
        del config["learning_rate"]
        return config | {_PER_WEIGHT: True}

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Self:
        arguments = {name: value for name, value in config.items() if name != _PER_WEIGHT}
        return super().from_config(arguments, custom_objects)

    @property
    def _schedule(self) -> None:
        return None

    def _sampling(self) -> Sampling:
        return dataclasses.replace(
            super()._sampling(),
            stages=self._stages,
            plan=self._plan,
            carry_on=self._carry_on,
            check_batch_size=lambda size: self._settings.check_batch_size(size, self.temperature),
        )

    def _complete(
        self, update: Update, scalars: Scalars, positions: tuple[int, ...]
    ) -> tuple[Update, Scalars]:
        self._require_length()
        return super()._complete(update, scalars, positions)

    def _stages(self) -> Stages:
        self._require_length()
        return self._settings.rule([]).stages(None)

    def _plan(self, count_steps: Callable[[], int | None]) -> None:
        """Takes the length of a `fit`. An earlier `fit` that took no step does not count."""
        has_started = self._settings.steps is not None and self.iterations.numpy()
        if self._given_settings.steps is None and not has_started and (steps := count_steps()):
            self._set_length(steps)

    def _carry_on(self, saved: dict[str, Any], step: int) -> None:
        if step and self._given_settings.steps is None and saved.get("steps"):
            self._set_length(saved["steps"])

    def _set_length(self, steps: int) -> None:
        self._settings = self._given_settings._replace(steps=steps).checked()
        if self.built:
            self._rule = self._rule_for(self._trainable_variables)

    def _require_length(self) -> None:
        if self._settings.steps is None:
            rule = (
                "given, unless `fit` has a `tfp_bdl.callbacks.SampleCollector` and knows its own "
                "length, from the data or from `steps_per_epoch`"
            )
            raise ValueError(checks.message("steps", rule, None))

    def _rule_for(self, variables: Sequence[keras.Variable]) -> AdaptiveHamiltonian:
        # Keras may build the optimizer before a collector has said how long the run is. The slots
        # do not depend on the length, and no step is taken without it.
        settings = self._settings._replace(steps=self._settings.steps or 2**31 - 1).checked()
        return settings.rule([math.prod(variable.shape) for variable in variables])

    def _latest_step_sizes(self) -> Tensor:
        index, sizes = ops.maximum(self.iterations - 1, 0), []
        for slots in self._slots:
            state = AdaptiveState(*map(ops.convert, slots))
            temperature = ops.cast(self._temperature, state.momenta.dtype) / self.num_data
            size = self._rule.step_size(state, Step(index, None, temperature))
            sizes.append(ops.cast(size, keras.config.floatx()))
        return ops.where(self.iterations > 0, ops.stack(sizes), FIRST_STEP_SIZE)

    def _kinetic_energies(self) -> list[KineticEnergy]:
        return [
            kinetic_energy(variable, AdaptiveState(*slots).momenta.numpy(), 1 / self.num_data)
            for variable, slots in zip(self._trainable_variables, self._slots, strict=True)
        ]


def _set_by_the_rule() -> float:
    raise NotImplementedError("`AutoSGHMC.learning_rate` takes its place.")
