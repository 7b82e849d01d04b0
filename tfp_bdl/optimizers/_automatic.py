"""`AutoSGHMC`, the Keras optimizer that finds its own step sizes."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, Literal, Self

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import Workers, compiling, ops, path_of, saved_variables
from tfp_bdl._base import LearningRate, Tensor, TensorLike, checks, configs
from tfp_bdl._chain import (
    KineticEnergy,
    bytes_of_a_draw,
    count_draws,
    default_priors,
    default_settings,
    default_temperature,
    is_classifier,
    kinetic_energy,
)
from tfp_bdl._keras import probes
from tfp_bdl._model import read_compiled_loss
from tfp_bdl._rules import AdaptiveHamiltonian, AdaptiveState, Automatic, Stages, Step
from tfp_bdl._store import migrations
from tfp_bdl._units import trained_weights
from tfp_bdl.optimizers._sampler import Sampler
from tfp_bdl.optimizers._sampling import Sampling, Training
from tfp_bdl.optimizers._update import Scalars, Update

_NO_LEARNING_RATE = "left out, since `AutoSGHMC` finds its own; `SGHMC` takes one"
_SHOWN_BEFORE_ANY_STEP = 1e-3  # Keras's tools need a number for the learning rate.
_OF_THE_RULE = ("cycles", "exploration", "tolerance", "full_batch")

# These keys are part of the saved format. The first tells a config from one of version 0.1.
_PER_WEIGHT, _LEFT_OUT, _CHOSEN = "per_weight", "left_out", "chosen"
_PRIORS, _SAMPLES = "chosen_priors", "samples_per_cycle"


@keras.saving.register_keras_serializable("tfp_bdl.optimizers")
class AutoSGHMC(Sampler):
    """SGHMC that finds a step size for each weight. It is the sampler behind `tfp_bdl.sample`.

    It first optimises, with Muon and Adam at a rate that suits each variable's size. Then each
    weight takes the step size at which minibatch noise adds no more than `tolerance` to its
    temperature, and the chain samples. The first fifth of that stage is burn-in, in which a
    collector takes no sample. After that a step size changes only to shrink, if the chain would
    blow up. A step of sampling is

        k  = p - sqrt(h) g
        p <- m k + sqrt((1 - m^2) T / N) xi
        w <- w + sqrt(h) (k + p) / 2

    Here g is the gradient of the mean loss minus `log prior / N`, N is `num_data`, T the
    temperature and xi standard normal noise. h is the weight's step size, and m is `momentum`.
    It keeps four slots: p, the last g, its mean squared change, and the starting weights.

    Beside a `callbacks.SampleCollector`, what you leave out is chosen before the first step, as
    `tfp_bdl.sample` would choose it without pilot chains. `get_config` shows the result, and saved
    models, weights and backups keep it.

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
            to priors, or None to leave it to the model's regularizers. `"auto"` infers each
            kernel's scale, centres trained layers on their weights, and adds nothing to a variable
            that has a regularizer.
        temperature: At 1 the sampler draws from the Bayesian posterior. A lower value gives a
            narrower, "cold" posterior, and at 0 the sampler only optimises. `"auto"` is 1, except
            for a classifier with many weights for its examples.
        cycles: How many times to optimise and then sample, in at least 20 steps each. The default
            is 1.
        exploration: The share of each cycle that optimises and adapts, in (0, 1). By default it is
            from 0.3 to 0.8, and highest in a short or a cold run.
        tolerance: The share by which minibatch noise may raise a weight's temperature while
            sampling. Lower is more exact, and mixes more slowly. By default it is from 0.05 to
            0.2, and highest in a short run.
        excess_loss: While sampling, minibatch noise may raise the loss by half of this, in nats per
            example. Where weights outnumber examples, it limits the steps before `tolerance` does.
        restart: From the second cycle on, each begins this share of the way back to the starting
            weights, so that cycles find different solutions. In [0, 1].
        momentum: In [0, 1).
        full_batch: Set it only if the gradient has no noise: each batch is all the data, and the
            model has no random layer such as Dropout. The chain then samples with less friction,
            and mixes faster. With any noise the samples would be spread far too widely. By default
            it is set if the model and the data show that there is none.
        seed: The seed of the noise. If it is None, one is drawn, which
            `keras.utils.set_random_seed` makes repeatable.
        **kwargs: Keras's `name` and `loss_scale_factor`. It takes no `learning_rate`. Weight decay,
            clipping, EMA and gradient accumulation would change the target, and are refused.
    """

    _rule: AdaptiveHamiltonian
    _classifies = False  # Until a collector shows it the model.
    _advice = "lower `excess_loss` and `tolerance`"

    def __init__(
        self,
        *,
        num_data: int,
        steps: int | None = None,
        prior: priors.PriorSpec | Literal["auto"] = "auto",
        temperature: float | Literal["auto"] = "auto",
        cycles: int | None = None,
        exploration: float | None = None,
        tolerance: float | None = None,
        excess_loss: float = 0.2,
        restart: float = 0.3,
        momentum: float = 0.98,
        full_batch: bool | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if "learning_rate" in kwargs:
            raise TypeError(
                checks.message("learning_rate", _NO_LEARNING_RATE, kwargs["learning_rate"])
            )
        optional = dict(
            zip(_OF_THE_RULE, (cycles, exploration, tolerance, full_batch), strict=True)
        )
        given: dict[str, Any] = {k: v for k, v in optional.items() if v is not None}
        given |= {"excess_loss": excess_loss, "restart": restart, "momentum": momentum}
        settings = Automatic(num_data, steps, 1)._replace(**given).checked()
        left_out = {_SAMPLES, *(optional.keys() - given.keys()), *["steps"] * (steps is None)}
        for name, value in (("prior", prior), ("temperature", temperature)):
            if isinstance(value, str):
                checks.one_of(name, value, ["auto"])
                left_out.add(name)
        # Keras needs a learning rate. Given a number it would add a variable, which saved
        # optimizers do not have; given a function it adds none.
        super().__init__(
            _set_by_the_rule,
            num_data=num_data,
            prior=None if isinstance(prior, str) else prior,
            temperature=1.0 if isinstance(temperature, str) else temperature,
            seed=seed,
            **kwargs,
        )
        # `_plan` chooses the settings that are left out, unless a stored run is carried on.
        self._settings, self._left_out = settings, frozenset(left_out)
        self._chooses_prior = "prior" in left_out
        self._trained: frozenset[int] = frozenset()
        self._samples_per_cycle: int | None = None

    @property
    def prior(self) -> Any:
        """The prior as it was given. Once the sampler is built, `"auto"` gives way to a dict."""
        if not self._chooses_prior:
            return self._prior
        return priors.by_path(self._trainable_variables, self._priors) if self.built else "auto"

    @property
    def temperature(self) -> float:
        """The target's temperature. It can be set between steps, with no new `compile`."""
        return super().temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._temperature.assign(checks.non_negative("temperature", value))
        self._left_out -= {"temperature"}

    @property
    def step_sizes(self) -> dict[str, float]:
        """The geometric mean of each variable's sampling step sizes, by the variable's path.

        They are on the scale of SGD's learning rate. While the chain optimises, they are those that
        it would sample with.
        """
        sizes = np.asarray(self._latest_step_sizes()).tolist() if self.built else []
        return dict(zip(map(path_of, self._trainable_variables), sizes, strict=True))

    @property
    def learning_rate(self) -> Tensor:
        """The geometric mean of `step_sizes` over the weights. It cannot be set."""
        if not self.built:
            return ops.cast(_SHOWN_BEFORE_ANY_STEP, "float32")
        shares = np.divide(self._rule.sizes, sum(self._rule.sizes))
        sizes = ops.where(shares > 0, self._latest_step_sizes(), 1)  # An empty variable has none.
        return ops.exp(ops.sum(ops.log(sizes) * shares))

    @learning_rate.setter
    def learning_rate(self, value: LearningRate) -> None:
        raise TypeError(checks.message("learning_rate", _NO_LEARNING_RATE, value))

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            self._rule = self._rule_for(variables)
            if "prior" in self._left_out and (fit := probes.running_fit()):
                self._find_trained_weights(fit.model)
            super().build(variables)

    def save_own_variables(self, store: MutableMapping[str, TensorLike]) -> None:
        """A file of weights has no config, so what was chosen is saved with the variables."""
        super().save_own_variables(store)
        store[_CHOSEN] = np.frombuffer(json.dumps(self._chosen()).encode(), np.uint8)

    def load_own_variables(self, store: Mapping[str, TensorLike]) -> None:
        values = {key: store[key] for key in list(store.keys())}
        if _CHOSEN in values:
            chosen = json.loads(np.asarray(values.pop(_CHOSEN)).tobytes())
        else:
            chosen = migrations.settings_of_older_weights(values)
        count = len(saved_variables(self))
        # Version 0.1 saved one more variable for each of the model's.
        is_of_0_1 = self.built and len(values) == count + len(self._slots)
        has_begun = chosen is not None and bool(np.asarray(values["0"]))
        if chosen is not None and (len(values) == count or is_of_0_1):
            if "temperature" in self._left_out:
                self._temperature.assign(values["1"])
            if has_begun:
                self._take_settings(chosen)
                self._left_out &= {"steps"}  # Older files do not say it.
        elif has_begun:  # A new chain begins, but weights that have seen the data are no centre.
            self._take_prior(chosen)
            self._left_out -= {"prior"}
        if is_of_0_1:
            arrays = [np.asarray(values[str(number)]) for number in range(len(values))]
            arrays = migrations.upgrade_auto_sghmc(arrays, len(self._slots), self._settings)
            values = {str(number): value for number, value in enumerate(arrays)}
        super().load_own_variables(values)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | self._chosen() | {_PER_WEIGHT: True}
        del config["learning_rate"]
        return config | ({_LEFT_OUT: sorted(self._undecided)} if self._undecided else {})

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Self:
        left_out = config.get(_LEFT_OUT, ["steps"] * (config.get("steps") is None))
        ours = (_PER_WEIGHT, _LEFT_OUT, _PRIORS, _SAMPLES)
        arguments = {name: value for name, value in config.items() if name not in ours}
        sampler = super().from_config(arguments, custom_objects)
        sampler._left_out = frozenset(left_out)  # noqa: SLF001
        sampler._samples_per_cycle = config.get(_SAMPLES)  # noqa: SLF001
        if _PRIORS in config and "prior" not in left_out:
            sampler._keep_priors(config[_PRIORS])  # noqa: SLF001
        return sampler

    def __repr__(self) -> str:
        unset = {k: "auto" if k in ("prior", "temperature") else None for k in self._undecided}
        return configs.describe(self, **{"prior": self.prior} | unset)

    @property
    def _undecided(self) -> frozenset[str]:
        """The settings that a `fit` may still choose. After a step, none of them changes."""
        has_begun = self._settings.steps is not None and self.iterations.numpy()
        return frozenset() if has_begun else self._left_out

    @property
    def _schedule(self) -> None:
        return None

    def _sampling(self) -> Sampling:
        return dataclasses.replace(
            super()._sampling(),
            stages=self._stages,
            plan=self._plan,
            samples_per_cycle=lambda: self._samples_per_cycle,
            chosen=self._describe,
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

    def _plan(self, describe: Callable[[], Training]) -> None:
        """Chooses what was left out. An earlier `fit` that took no step does not count."""
        if not (names := self._undecided):
            return
        model, *facts = describe()
        steps, per_pass, per_example, is_exact = _of_chief(model, facts)
        if not (steps := steps if "steps" in names else self._settings.steps):
            return
        if not self.iterations.numpy():
            if "temperature" in names:
                likelihood, amount = read_compiled_loss(model), (self.num_data, per_example)
                self._temperature.assign(default_temperature(model, likelihood, *amount))
            if "prior" in names:
                self._classifies = is_classifier(read_compiled_loss(model))
                self._find_trained_weights(model)
                self._use_priors([])
        usual = Automatic(self.num_data, steps, 1)
        if per_pass:
            epochs = steps / per_pass / (1 if "cycles" in names else self._settings.cycles or 1)
            is_full = is_exact if "full_batch" in names else self._settings.full_batch
            usual = default_settings(
                self.num_data, steps, epochs, self.temperature, full_batch=is_full
            )
        self._set(usual._asdict())
        if _SAMPLES in names:
            size = bytes_of_a_draw(model)
            self._samples_per_cycle = count_draws(self._settings, per_pass or 1, max(size, 1))

    def _carry_on(self, saved: dict[str, Any], step: int) -> None:
        if step:
            self._take_settings(saved)
            if "temperature" in self._left_out:
                self._temperature.assign(saved.get("temperature", 1.0))

    def _take_settings(self, saved: dict[str, Any]) -> None:
        """Takes what was left out from the stored settings of a run that has begun."""
        self._take_prior(saved)
        self._samples_per_cycle = saved.get(_SAMPLES)
        self._set({**Automatic._field_defaults, "steps": self._settings.steps} | saved)

    def _take_prior(self, saved: dict[str, Any]) -> None:
        if "prior" in self._left_out:
            self._trained = frozenset()
            is_older = saved.get("prior") == priors.serialize(priors.DEFAULT)
            self._use_priors(saved.get(_PRIORS, []), is_older=is_older)

    def _use_priors(self, stored: list[Any], *, is_older: bool = False) -> None:
        """Sets a prior that was left out: the stored one, that of 0.1 and 0.2, or a new choice."""
        self._prior, self._chooses_prior = priors.DEFAULT if is_older else None, not is_older
        self._keep_priors(stored)
        if self.built:
            self._resolve_priors(self._trainable_variables)

    def _set(self, settings: dict[str, Any]) -> None:
        """Takes those of the rule's settings that were left out."""
        taken = {name: settings[name] for name in self._left_out & {"steps", *_OF_THE_RULE}}
        self._settings = self._settings._replace(**taken).checked()
        if self.built:
            self._rule = self._rule_for(self._trainable_variables)

    def _find_trained_weights(self, model: keras.Model) -> None:
        with compiling.outside_trace():
            found = _trained_in(model)
            flags = _of_chief(model, [id(variable) in found for variable in model.weights])
        self._trained = frozenset(
            id(v) for v, flag in zip(model.weights, flags, strict=True) if flag
        )

    def _new_priors(self, variables: Sequence[keras.Variable]) -> list[priors.Prior | None]:
        if not self._chooses_prior:
            return super()._new_priors(variables)
        with compiling.outside_trace():
            readable = [v if _has_value(v) else _zeros_like(v) for v in variables]
            is_cooled = self._classifies and self.temperature < 1
            kind = {"is_cooled": is_cooled, "classifies": self._classifies}
            return default_priors(readable, self.num_data, self._trained, **kind)

    def _chosen(self) -> dict[str, Any]:
        """The part of the config that can differ from the script's arguments."""
        chosen = self._settings._asdict()
        if self._chooses_prior:
            chosen |= {"prior": "auto", _PRIORS: self._priors_by_shape()}
        elif self._prior is priors.DEFAULT:
            chosen["prior"] = priors.serialize(priors.DEFAULT)
        return chosen | ({_SAMPLES: self._samples_per_cycle} if self._samples_per_cycle else {})

    def _describe(self) -> dict[str, Any]:
        described = {name: getattr(self._settings, name) for name in _OF_THE_RULE}
        if self._chooses_prior and self.built:
            described["prior"] = priors.describe_each(self._trainable_variables, self._priors)
        return described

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
        return ops.where(self.iterations > 0, ops.stack(sizes), _SHOWN_BEFORE_ANY_STEP)

    def _kinetic_energies(self) -> list[KineticEnergy]:
        """They are NaN while the chain optimises, since it has no momenta then."""
        latest = Step(ops.maximum(self.iterations - 1, 0), None)
        unit = math.nan if self._rule.is_optimising(latest) else 1 / self.num_data
        return [
            kinetic_energy(variable, AdaptiveState(*slots).momenta.numpy(), unit)
            for variable, slots in zip(self._trainable_variables, self._slots, strict=True)
        ]


def _has_value(variable: keras.Variable) -> bool:
    """On TensorFlow, a variable that the first step makes is empty until that step has run."""
    return np.shape(variable.numpy()) == tuple(variable.shape)


def _zeros_like(variable: keras.Variable) -> keras.Variable:
    zeros = keras.Variable("zeros", variable.shape, variable.dtype)
    zeros.regularizer = variable.regularizer
    return zeros


def _trained_in(layer: keras.Layer) -> set[int]:
    if all(map(_has_value, layer.weights)):
        return trained_weights(layer)
    return set().union(*map(_trained_in, getattr(layer, "layers", [])))


def _of_chief(model: keras.Model, values: list[Any]) -> list[Any]:
    """Workers have their own initializers and data, but must choose alike."""
    return Workers(model).from_chief(values)


def _set_by_the_rule() -> float:
    raise NotImplementedError("`AutoSGHMC.learning_rate` takes its place.")
