"""SGLD, SGHMC and pSGLD as Keras optimizers."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from tfp_bdl import priors, schedules
from tfp_bdl._base import LearningRate, checks
from tfp_bdl._chain import KineticEnergy, kinetic_energy
from tfp_bdl._rules import Hamiltonian, Langevin, PreconditionedLangevin
from tfp_bdl.optimizers._sampler import Sampler

_FORGOTTEN = 1e-5  # A step whose share of the velocity's variance is below this does not count.
_LONGEST_MEMORY = 10_000  # Steps.
_POINTS_OF_A_FOREIGN_SCHEDULE = 6  # Where another package's schedule is evaluated.

_register = keras.saving.register_keras_serializable("tfp_bdl.optimizers")


@_register
class SGLD(Sampler):
    """Stochastic gradient Langevin dynamics: SGD with noise, which samples the posterior.

        w <- w - lr g + sqrt(2 lr T / N) xi

    Here g is the gradient of the mean loss minus `log prior / N`, N is `num_data`, T the
    temperature and xi standard normal noise. At temperature 0 it is plain SGD. It has no slots.

    Welling & Teh 2011, [Bayesian Learning via Stochastic Gradient Langevin
    Dynamics](https://mlanthology.org/icml/2011/welling2011icml-bayesian/).

    The posterior of a line's slope:

    >>> import keras, numpy as np, tfp_bdl as bdl
    >>> x, noise = np.random.default_rng(7).normal(size=(2, 100, 1))
    >>> data = bdl.batches(x, 2 * x + noise, batch_size=50, seed=0).repeat()
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> sampler = bdl.optimizers.SGLD(0.1, num_data=100, seed=0)
    >>> model.compile(sampler, bdl.likelihoods.Normal(1.0), steps_per_execution=20)
    >>> collector = bdl.callbacks.SampleCollector(burn_in=100, every=20)
    >>> _ = model.fit(data, steps_per_epoch=2000, callbacks=[collector], shuffle=False, verbose=0)
    >>> slope = collector.posterior.predict(np.ones((1, 1)), verbose=0)
    >>> print(f"{slope.mean().item():.1f} +- {slope.epistemic().item() ** 0.5:.1f}")
    2.0 +- 0.1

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
        super().__init__(
            learning_rate,
            num_data=num_data,
            prior=prior,
            temperature=temperature,
            seed=seed,
            **kwargs,
        )
        self._rule = Langevin()


@_register
class SGHMC(Sampler):
    """Stochastic gradient Hamiltonian Monte Carlo: SGD with momentum and noise.

        v <- momentum v - lr g + sqrt(2 (1 - momentum) lr T / N) xi
        w <- w + v

    Here g is the gradient of the mean loss minus `log prior / N`, N is `num_data`, T the
    temperature and xi standard normal noise. At temperature 0 it is SGD with momentum. Its one slot
    is the velocity v.

    Chen, Fox & Guestrin 2014, [Stochastic Gradient Hamiltonian Monte
    Carlo](https://arxiv.org/abs/1402.4102).

    The posterior of a line's slope, in four cycles:

    >>> import keras, numpy as np, tfp_bdl as bdl
    >>> x, noise = np.random.default_rng(7).normal(size=(2, 100, 1))
    >>> data = bdl.batches(x, 2 * x + noise, batch_size=50, seed=0).repeat()
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> schedule = bdl.schedules.Cyclical(0.1, steps_per_cycle=500, exploration=0.2)
    >>> sampler = bdl.optimizers.SGHMC(schedule, num_data=100, seed=0)
    >>> model.compile(sampler, bdl.likelihoods.Normal(1.0), steps_per_execution=20)
    >>> collector = bdl.callbacks.SampleCollector(every=20)
    >>> _ = model.fit(data, steps_per_epoch=2000, callbacks=[collector], shuffle=False, verbose=0)
    >>> slope = collector.posterior.predict(np.ones((1, 1)), verbose=0)
    >>> print(f"{slope.mean().item():.1f} +- {slope.epistemic().item() ** 0.5:.1f}")
    2.0 +- 0.1

    Args:
        learning_rate: As for `keras.optimizers.SGD`: a positive number or a schedule. With
            `schedules.Cyclical` the exploration stages run at temperature 0.
        num_data: The number of training examples.
        prior: A `priors.Prior` for every variable, a dict from regular expressions on their paths
            to priors, or None to leave it to the model's regularizers. If left out it is
            `Normal(1.0)` for each variable that has no regularizer.
        temperature: At 1 the sampler draws from the Bayesian posterior. A lower value gives a
            narrower, "cold" posterior, and at 0 the sampler only optimises.
        momentum: In [0, 1); the friction is `1 - momentum`.
        seed: The seed of the noise. If it is None, one is drawn, which
            `keras.utils.set_random_seed` makes repeatable.
        **kwargs: Keras's `name` and `loss_scale_factor`. Weight decay, clipping, EMA and gradient
            accumulation would change the target, and are refused.
    """

    _rule: Hamiltonian

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        num_data: int,
        prior: priors.PriorSpec = priors.DEFAULT,
        temperature: float = 1.0,
        momentum: float = 0.9,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            num_data=num_data,
            prior=prior,
            temperature=temperature,
            seed=seed,
            **kwargs,
        )
        self._rule = Hamiltonian(checks.fraction("momentum", momentum, one=False))

    @property
    def momentum(self) -> float:
        """The share of the velocity that each step keeps."""
        return self._rule.momentum

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum}

    def _kinetic_energies(self) -> list[KineticEnergy]:
        steps_taken = int(self.iterations.numpy())
        variance = _unit_velocity_variance(
            self._schedule, steps_taken, self.momentum, self.num_data
        )
        return [
            kinetic_energy(variable, self._state_type(*slots).velocity.numpy(), variance)
            for variable, slots in zip(self._trainable_variables, self._slots, strict=True)
        ]


@_register
class PSGLD(Sampler):
    """SGLD with RMSprop's preconditioner, which is held still while it samples.

        V <- rho V + (1 - rho) g^2,  G = 1 / (epsilon + sqrt(V))
        w <- w - lr G g + sqrt(2 lr G T / N) xi

    Here g is the gradient of the mean loss minus `log prior / N`, N is `num_data`, T the
    temperature and xi standard normal noise. Its one slot is V.

    A G that follows the chain biases it: on a standard normal the variance comes out a third too
    large. So V stops changing after `adaptation_steps`, and a collector takes no sample before
    then. While V adapts, at temperature 0, this is RMSprop.

    Li, Chen, Carlson & Carin 2016, [Preconditioned Stochastic Gradient Langevin Dynamics for Deep
    Neural Networks](https://arxiv.org/abs/1512.07666).

    The posterior of a line's slope:

    >>> import keras, numpy as np, tfp_bdl as bdl
    >>> x, noise = np.random.default_rng(7).normal(size=(2, 100, 1))
    >>> data = bdl.batches(x, 2 * x + noise, batch_size=50, seed=0).repeat()
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> sampler = bdl.optimizers.PSGLD(0.03, num_data=100, adaptation_steps=300, seed=0)
    >>> model.compile(sampler, bdl.likelihoods.Normal(1.0), steps_per_execution=20)
    >>> collector = bdl.callbacks.SampleCollector(every=20)
    >>> _ = model.fit(data, steps_per_epoch=2000, callbacks=[collector], shuffle=False, verbose=0)
    >>> slope = collector.posterior.predict(np.ones((1, 1)), verbose=0)
    >>> print(f"{slope.mean().item():.1f} +- {slope.epistemic().item() ** 0.5:.1f}")
    2.0 +- 0.1

    Args:
        learning_rate: A positive number or a schedule, on RMSprop's scale: near 1e-3 for a network.
            With `schedules.Cyclical` the exploration stages run at temperature 0.
        num_data: The number of training examples.
        prior: A `priors.Prior` for every variable, a dict from regular expressions on their paths
            to priors, or None to leave it to the model's regularizers. If left out it is
            `Normal(1.0)` for each variable that has no regularizer.
        temperature: At 1 the sampler draws from the Bayesian posterior. A lower value gives a
            narrower, "cold" posterior, and at 0 the sampler only optimises.
        rho: The decay of the mean of squared gradients, in [0, 1).
        epsilon: Positive; G is at most its inverse.
        adaptation_steps: How many noisy steps adapt V; by default 1,000. With a cyclical schedule
            they start each sampling stage, by default its first quarter, and exploration adapts
            too. Exploration alone will not do: without noise the gradients can vanish, and G
            would freeze too large.
        seed: The seed of the noise. If it is None, one is drawn, which
            `keras.utils.set_random_seed` makes repeatable.
        **kwargs: Keras's `name` and `loss_scale_factor`. Weight decay, clipping, EMA and gradient
            accumulation would change the target, and are refused.
    """

    _rule: PreconditionedLangevin

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        num_data: int,
        prior: priors.PriorSpec = priors.DEFAULT,
        temperature: float = 1.0,
        rho: float = 0.99,
        epsilon: float = 1e-5,
        adaptation_steps: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            num_data=num_data,
            prior=prior,
            temperature=temperature,
            seed=seed,
            **kwargs,
        )
        self._rule = PreconditionedLangevin(
            checks.fraction("rho", rho, one=False),
            checks.positive("epsilon", epsilon),
            checks.optional_integer("adaptation_steps", adaptation_steps),
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | dataclasses.asdict(self._rule)


def _unit_velocity_variance(
    schedule: LearningRate, steps_taken: int, momentum: float, num_data: int
) -> float:
    """The velocity's variance after the latest step, at temperature 1 and with no gradient.

    With momentum m, step size h and curvature c, the stationary variances of the velocity and of
    the weight are

        2 h T / (N (1 + m)) * r  and  T / (N c) * r,  where r = 1 / (1 - h c / (2 (1 + m))).

    Minibatch noise multiplies both by one further factor. So the velocity's variance, divided by
    this function's result, is the temperature that the weights are really sampled at.

    The velocity sums the noise of earlier steps, each at its own step size. At the end of a cosine
    cycle, counting the latest size alone would overstate the temperature about fifty times.
    """
    decay = momentum**2
    memory = min(math.ceil(math.log(_FORGOTTEN, decay)), _LONGEST_MEMORY) if decay else 1
    rates = _recent_rates(schedule, steps_taken, memory)
    mean_rate = np.average(rates, weights=decay ** np.arange(memory))
    return float(2 * mean_rate / ((1 + momentum) * num_data))


def _recent_rates(schedule: LearningRate, steps_taken: int, count: int) -> np.ndarray:
    """The learning rates of the latest steps, the latest first."""
    if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        rate = schedule() if callable(schedule) else schedule
        return np.full(count, float(keras.ops.convert_to_numpy(rate)))
    steps = np.maximum(steps_taken - 1 - np.arange(count), 0)
    ages = np.geomspace(1, count, _POINTS_OF_A_FOREIGN_SCHEDULE).round().astype(int) - 1
    return schedules.rates_at(schedule, steps, anchors=steps[ages])
