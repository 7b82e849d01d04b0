"""What every mean-field layer has: a Gaussian for each weight, a prior, and their KL."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import keras

from tfp_bdl import priors
from tfp_bdl._backend import ops, tfd
from tfp_bdl._base import Distribution, Tensor, checks
from tfp_bdl.layers import _gaussian
from tfp_bdl.layers._gaussian import Noise
from tfp_bdl.layers._variational import ElboLog, VariationalLayer, variational_layers
from tfp_bdl.priors import require_independent


class Gaussian(NamedTuple):
    """The posterior of one variable, and its prior."""

    mean: keras.Variable
    raw_scale: keras.Variable  # Its softplus is the standard deviation.
    prior: priors.Prior


class GaussianLayer(VariationalLayer):
    """A layer whose weights are independent Gaussians. Its `build` ends in `_finish_building`."""

    _priors: list[Any]

    def __init__(
        self, *, prior: priors.PriorSpec, use_mean: bool, initial_scale: float, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.prior = check_prior(prior)
        self.initial_scale = checks.positive("initial_scale", initial_scale)
        self._first_use_mean = bool(use_mean)
        self._log = ElboLog()

    @property
    def use_mean(self) -> bool:
        """Whether the layer uses its means instead of sampling. Setting it needs no recompiling."""
        return not self._noise_gain.numpy() if self.built else self._first_use_mean

    @use_mean.setter
    def use_mean(self, value: bool) -> None:
        self._first_use_mean = bool(value)
        if self.built:
            self._noise_gain.assign(float(not value))

    def kl(self) -> Tensor:
        """KL(posterior || prior): in closed form where there is one, or else a one-sample estimate.

        Returns:
            A scalar in nats, neither divided by `num_data` nor multiplied by `kl_weight`.
        """
        weights = self._read_weights()
        their_priors = list(self._priors)
        kl = _gaussian.kl(*weights, their_priors, lambda t: Noise(self._fresh_key()).normal(t))
        return self._log.noting(kl)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "prior": priors.serialize(self.prior),
            "use_mean": self._first_use_mean,
            "initial_scale": self.initial_scale,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "prior": priors.deserialize(config["prior"])})

    def _built_gaussians(self) -> dict[str, Gaussian]:
        raise NotImplementedError

    def _gaussians(self) -> dict[str, Gaussian]:
        if not self.built:
            raise ValueError(f"The layer {self.name!r} must be built first: call it on some data.")
        return self._built_gaussians()

    def _add_raw_scale(self, name: str, mean: keras.Variable) -> keras.Variable:
        start = keras.initializers.Constant(float(_gaussian.raw_scale_of(self.initial_scale)))
        options = {"shape": mean.shape, "dtype": mean.dtype, "autocast": False}
        return self.add_weight(name=f"{name}_raw_scale", initializer=start, **options)

    def _finish_building(self, means_and_scales: Sequence[keras.Variable]) -> None:
        self._carry_kl(means_and_scales)
        self._build_state()
        self._noise_gain = self._add_setting("noise_gain", float(not self._first_use_mean))

    def _kl_of_step(self) -> Tensor:
        return self.kl()

    def _random_weights(self) -> list[keras.Variable]:
        return [each.mean for each in self._gaussians().values()] if self.built else []

    def _read_weights(self) -> _gaussian.Weights:
        means, raws, _ = zip(*self._gaussians().values(), strict=True)
        return _gaussian.Weights(*([ops.convert(v) for v in vs] for vs in (means, raws)))

    def _posterior(self, name: str) -> Distribution:
        mean, raw = (ops.for_tfp(ops.convert(v)) for v in self._gaussians()[name][:2])
        raw = self._log.noting(raw)  # A user's loss may compute the KL from this distribution.
        return tfd.Independent(tfd.Normal(mean, ops.softplus(raw)), mean.ndim)

    def _prior(self, name: str) -> Distribution:
        mean, _, prior = self._gaussians()[name]
        one = prior.distribution(mean.dtype)
        from tfp_bdl._backend.on_tensorflow import internals  # `distribution` has imported TFP.

        return tfd.Independent(internals.broadcast(one, mean.shape), mean.ndim)


def check_prior(prior: Any) -> priors.PriorSpec:
    priors.check_spec(prior)
    if prior is None or (not isinstance(prior, priors.Prior) and None in prior.values()):
        raise ValueError(checks.message("prior", "given, since the KL is measured from it", prior))
    for each in [prior] if isinstance(prior, priors.Prior) else prior.values():
        require_independent(each)
    return prior


def mean_field_layers(model: keras.Layer) -> list[GaussianLayer]:
    layers = [layer for layer in variational_layers(model) if isinstance(layer, GaussianLayer)]
    if not layers:
        raise ValueError(
            "`model` must hold a mean-field layer; `tfp_bdl.to_mean_field` converts stock ones. "
            f"Received: model={model!r}"
        )
    return layers


@contextlib.contextmanager
def posterior_mean(model: keras.Layer) -> Iterator[None]:
    """A context in which the model's mean-field layers use their means instead of sampling.

    It also acts on functions that were traced before. The draws of a `Posterior` are not affected.

    Args:
        model: A model or layer that holds a mean-field layer, at any depth.

    Yields:
        Nothing. On leaving, each layer's `use_mean` is as it was.
    """
    before = {layer: layer.use_mean for layer in mean_field_layers(model)}
    try:
        for layer in before:
            layer.use_mean = True
        yield
    finally:
        for layer, use_mean in before.items():
            layer.use_mean = use_mean
