"""The CDF of each target alone, of any TFP distribution.

TFP's own `cdf` will not do. It is joint for a vector, gives NaN or any number beyond the support,
and for most counts rises smoothly between the whole numbers.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl.likelihoods import _special

# From values, shaped as the distribution's samples, to P(Y <= value) and its slope.
Measure: TypeAlias = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]

DISCRETE, CONTINUOUS, UNDECLARED = "discrete", "continuous", "undeclared"
COMPOSITES = (tfd.Mixture, tfd.MixtureSameFamily, tfd.Independent, tfd.TransformedDistribution)
_SAMPLES = 4096  # In all, to see whether a distribution's values are whole.


@contextlib.contextmanager
def needing(distribution: tfd.Distribution, what: str, method: str) -> Iterator[None]:
    """Says how to give a distribution what it lacks."""
    try:
        yield
    except NotImplementedError as error:
        raise NotImplementedError(
            f"The likelihood's distribution, {type(distribution).__name__}, has no {what}. Have "
            f"`distribution` return a subclass of it that defines `{method}`."
        ) from error


def kinds_in(distribution: tfd.Distribution) -> set[str]:
    """What each of its components says of itself: a discrete one has no map from the real line."""
    if isinstance(distribution, tfd.Mixture):
        return set().union(*map(kinds_in, distribution.components))
    if isinstance(distribution, tfd.MixtureSameFamily):
        return kinds_in(distribution.components_distribution)
    if isinstance(distribution, tfd.Independent | tfd.TransformedDistribution):
        return kinds_in(distribution.distribution)
    try:
        onto = distribution.experimental_default_event_space_bijector()
    except (NotImplementedError, TypeError, AttributeError):  # As some of TFP's own do.
        return {UNDECLARED}
    return {DISCRETE if onto is None else CONTINUOUS}


def map_onto(continuous: tfd.Distribution) -> Any:
    """The bijector from the real line onto its support, if it has one."""
    with contextlib.suppress(NotImplementedError):
        return continuous.experimental_default_event_space_bijector()
    return None


def measure_of(distribution: tfd.Distribution) -> Measure:
    if isinstance(distribution, tfd.Independent):
        return measure_of(distribution.distribution)
    if isinstance(distribution, tfd.Mixture | tfd.MixtureSameFamily):
        return _of_mixture(distribution)
    is_vector = bool(distribution.event_shape.rank)
    if is_vector and (marginals := _marginals(distribution)) is not None:
        return measure_of(marginals)
    if not is_vector and kinds_in(distribution) == {CONTINUOUS} and map_onto(distribution):
        return _of_continuous(distribution)
    is_mapped = isinstance(distribution, tfd.TransformedDistribution)
    if is_mapped and not distribution.bijector.forward_min_event_ndims:
        return _of_mapped(distribution)
    if is_vector:
        with needing(distribution, "CDF for each of its targets alone", "marginals()"):
            raise NotImplementedError
    return _of_discrete(distribution)


def _marginals(joint: Any) -> tfd.Distribution | None:
    """A distribution with a batch member for each element of the vector."""
    if hasattr(joint, "marginals"):
        return joint.marginals()
    if isinstance(joint, tfd.MultivariateNormalLinearOperator):
        return tfd.Normal(joint.mean(), joint.stddev())
    if isinstance(joint, tfd.MultivariateStudentTLinearOperator):
        scales = tf.norm(joint.scale.to_dense(), axis=-1)
        return tfd.StudentT(joint.df[..., tf.newaxis], joint.loc, scales)
    if isinstance(joint, tfd.Dirichlet):
        total = tf.reduce_sum(joint.concentration, -1, keepdims=True)
        return tfd.Beta(joint.concentration, total - joint.concentration)
    if isinstance(joint, tfd.Multinomial):
        return tfd.Binomial(joint.total_count[..., tf.newaxis], probs=joint.probs_parameter())
    return None


def _of_mixture(mixture: Any) -> Measure:
    axis, is_listed = -1 - mixture.event_shape.rank, isinstance(mixture, tfd.Mixture)
    which = mixture.cat if is_listed else mixture.mixture_distribution
    shares = which.probs_parameter()[(..., *[tf.newaxis] * mixture.event_shape.rank)]
    parts = mixture.components if is_listed else [mixture.components_distribution]
    measures = list(map(measure_of, parts))

    def measure(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if is_listed:
            pairs = zip(*(each(value) for each in measures), strict=True)
            found = [tf.stack(results, axis) for results in pairs]
        else:
            found = list(measures[0](tf.expand_dims(value, axis)))
        at_most, slope = (tf.reduce_sum(tf.cast(shares, e.dtype) * e, axis) for e in found)
        return at_most, slope

    return measure


def _of_continuous(distribution: tfd.Distribution) -> Measure:
    onto = map_onto(distribution)

    def measure(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        inside = tf.stop_gradient(onto.forward(tf.zeros_like(value)))
        is_inside = tf.math.is_finite(onto.inverse(value))
        safe = tf.where(is_inside, value, inside)  # Or its NaN would reach the gradient.
        with needing(distribution, "CDF", "_cdf"):
            at_most = tf.where(is_inside, distribution.cdf(safe), _step(value, inside))
        return at_most, tf.where(is_inside, distribution.prob(safe), 0)

    return measure


def _of_mapped(distribution: tfd.TransformedDistribution) -> Measure:
    bijector, of_base = distribution.bijector, measure_of(distribution.distribution)

    def measure(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        inside = bijector.forward(tf.zeros_like(value))
        is_inside = tf.math.is_finite(bijector.inverse(value))
        base = bijector.inverse(tf.where(is_inside, value, inside))
        rises = bijector.forward(tf.ones_like(value)) > inside
        at_most, slope = of_base(tf.where(rises, base, _special.just_below(base, base.dtype)))
        at_most = tf.where(is_inside, tf.where(rises, at_most, 1 - at_most), _step(value, inside))
        slope *= tf.exp(-bijector.forward_log_det_jacobian(base, 0))
        return at_most, tf.where(is_inside, slope, 0)

    return measure


def _of_discrete(distribution: tfd.Distribution) -> Measure:
    """Or of one that does not say what it is."""
    is_lattice = is_whole(distribution)
    is_flat = is_lattice | (kinds_in(distribution) == {DISCRETE})

    def measure(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with needing(distribution, "CDF", "_cdf"):
            at_most = distribution.cdf(tf.where(is_lattice, tf.floor(value), value))
        slope = tf.where(is_flat, tf.zeros_like(at_most), distribution.prob(value))
        return tf.cast(at_most, value.dtype), tf.cast(slope, value.dtype)

    return measure


def is_whole(distribution: tfd.Distribution) -> tf.Tensor:
    count = _SAMPLES // tf.maximum(tf.reduce_prod(distribution.batch_shape_tensor()), 1) + 1
    try:
        samples = tf.cast(distribution.sample(count, seed=tf.constant([0, 0])), tf.float64)
    except NotImplementedError:
        return tf.constant(kinds_in(distribution) == {DISCRETE})
    return ~tf.reduce_any(samples > tf.floor(samples))


def _step(value: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    return tf.cast(value > at, value.dtype)
