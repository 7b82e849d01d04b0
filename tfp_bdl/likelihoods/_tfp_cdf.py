"""The marginal CDF and the upper tail of any TFP distribution, and a check against its samples.

TFP's own `cdf` is not enough. It is joint for a vector, gives NaN or an arbitrary number outside
the support, and for most counts rises smoothly between the integers.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl._backend import ops
from tfp_bdl.likelihoods import _special

# From values, shaped as the distribution's samples, to P(Y <= value) and its slope.
CdfAndDensity: TypeAlias = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]

DISCRETE, CONTINUOUS, UNDECLARED = "discrete", "continuous", "undeclared"
_COMPOSITES = (tfd.Mixture, tfd.MixtureSameFamily, tfd.Independent, tfd.TransformedDistribution)
_SAMPLES = 4096  # In all, to see whether a distribution's values are whole.

# For the far tail.
_FAR = -5.0  # From this log mass down, the density is integrated.
_TAIL_NATS = 30.0
_SPACING = 0.125
_TIMES = np.arange(-3, 3.01, _SPACING)
# Double-exponential quadrature over (0, inf), which suits light and heavy tails alike.
_LOG_NODES = np.pi / 2 * np.sinh(_TIMES)
_LOG_WEIGHTS = _LOG_NODES + np.log(_SPACING * np.pi / 2 * np.cosh(_TIMES))

# For the check against samples.
_SAMPLES_IN_ALL = 2**19
_SAMPLES_PER_TARGET = 2**15  # At most, over all the draws.
_NATS = 30.0  # A sound CDF fails one comparison with a chance below exp(-30), or 1e-13.
_HARMLESS_ERROR = 0.002


@contextlib.contextmanager
def requiring(distribution: tfd.Distribution, what: str, method: str) -> Iterator[None]:
    """Turns a `NotImplementedError` into one that names the method to define."""
    try:
        yield
    except NotImplementedError as error:
        raise NotImplementedError(
            f"The likelihood's distribution, {type(distribution).__name__}, has no {what}. Have "
            f"`distribution` return a subclass of it that defines `{method}`."
        ) from error


def kinds_in(distribution: tfd.Distribution) -> set[str]:
    """Which kinds its components declare: a discrete one has no bijector from the real line."""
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


def _support_bijector(continuous: tfd.Distribution) -> Any:
    """The bijector from the real line onto its support, if it has one."""
    with contextlib.suppress(NotImplementedError):
        return continuous.experimental_default_event_space_bijector()
    return None


def marginal_cdf(distribution: tfd.Distribution) -> CdfAndDensity:
    if isinstance(distribution, tfd.Independent):
        return marginal_cdf(distribution.distribution)
    if isinstance(distribution, tfd.Mixture | tfd.MixtureSameFamily):
        return _mixture_cdf(distribution)
    is_vector = bool(distribution.event_shape.rank)
    if is_vector and (marginals := _marginals(distribution)) is not None:
        return marginal_cdf(marginals)
    if not is_vector and kinds_in(distribution) == {CONTINUOUS} and _support_bijector(distribution):
        return _continuous_cdf(distribution)
    is_mapped = isinstance(distribution, tfd.TransformedDistribution)
    if is_mapped and not distribution.bijector.forward_min_event_ndims:
        return _transformed_cdf(distribution)
    if is_vector:
        with requiring(distribution, "CDF for each of its targets alone", "marginals()"):
            raise NotImplementedError
    return _discrete_cdf(distribution)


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


def _mixture_cdf(mixture: Any) -> CdfAndDensity:
    axis, is_listed = -1 - mixture.event_shape.rank, isinstance(mixture, tfd.Mixture)
    which = mixture.cat if is_listed else mixture.mixture_distribution
    shares = which.probs_parameter()[(..., *[tf.newaxis] * mixture.event_shape.rank)]
    parts = mixture.components if is_listed else [mixture.components_distribution]
    cdfs = list(map(marginal_cdf, parts))

    def cdf(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if is_listed:
            pairs = zip(*(each(value) for each in cdfs), strict=True)
            found = [tf.stack(results, axis) for results in pairs]
        else:
            found = list(cdfs[0](tf.expand_dims(value, axis)))
        at_most, slope = (tf.reduce_sum(tf.cast(shares, e.dtype) * e, axis) for e in found)
        return at_most, slope

    return cdf


def _continuous_cdf(distribution: tfd.Distribution) -> CdfAndDensity:
    onto = _support_bijector(distribution)

    def cdf(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        inside = tf.stop_gradient(onto.forward(tf.zeros_like(value)))
        is_inside = tf.math.is_finite(onto.inverse(value))
        safe = tf.where(is_inside, value, inside)  # Otherwise a NaN would reach the gradient.
        with requiring(distribution, "CDF", "_cdf"):
            at_most = tf.where(is_inside, distribution.cdf(safe), _step(value, inside))
        return at_most, tf.where(is_inside, distribution.prob(safe), 0)

    return cdf


def _transformed_cdf(distribution: tfd.TransformedDistribution) -> CdfAndDensity:
    bijector, of_base = distribution.bijector, marginal_cdf(distribution.distribution)

    def cdf(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        inside = bijector.forward(tf.zeros_like(value))
        is_inside = tf.math.is_finite(bijector.inverse(value))
        base = bijector.inverse(tf.where(is_inside, value, inside))
        rises = bijector.forward(tf.ones_like(value)) > inside
        at_most, slope = of_base(tf.where(rises, base, _special.just_below(base, base.dtype)))
        at_most = tf.where(is_inside, tf.where(rises, at_most, 1 - at_most), _step(value, inside))
        slope *= tf.exp(-bijector.forward_log_det_jacobian(base, 0))
        return at_most, tf.where(is_inside, slope, 0)

    return cdf


def _discrete_cdf(distribution: tfd.Distribution) -> CdfAndDensity:
    """Also serves a distribution that does not declare whether it is discrete."""
    is_lattice = has_integer_values(distribution)
    is_flat = is_lattice | (kinds_in(distribution) == {DISCRETE})

    def cdf(value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with requiring(distribution, "CDF", "_cdf"):
            at_most = distribution.cdf(tf.where(is_lattice, tf.floor(value), value))
        slope = tf.where(is_flat, tf.zeros_like(at_most), distribution.prob(value))
        return tf.cast(at_most, value.dtype), tf.cast(slope, value.dtype)

    return cdf


def has_integer_values(distribution: tfd.Distribution) -> tf.Tensor:
    count = _SAMPLES // tf.maximum(tf.reduce_prod(distribution.batch_shape_tensor()), 1) + 1
    try:
        samples = tf.cast(distribution.sample(count, seed=tf.constant([0, 0])), tf.float64)
    except NotImplementedError:
        return tf.constant(kinds_in(distribution) == {DISCRETE})
    return ~tf.reduce_any(samples > tf.floor(samples))


def _step(value: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    return tf.cast(value > at, value.dtype)


def log_survival(distribution: tfd.Distribution, value: tf.Tensor) -> tf.Tensor:
    """log P(Y > value). Most of TFP's distributions have only 1 - CDF, which soon rounds to 0."""
    with requiring(distribution, "CDF", "_cdf"):
        if kinds_in(distribution) == {CONTINUOUS}:
            return _continuous_tail(distribution, value)
        if isinstance(distribution, _COMPOSITES):
            return tf.math.log1p(-marginal_cdf(distribution)(value)[0])
        is_whole = has_integer_values(distribution)
        return distribution.log_survival_function(tf.where(is_whole, tf.floor(value), value))


def _continuous_tail(distribution: tfd.Distribution, value: tf.Tensor) -> tf.Tensor:
    if (onto := _support_bijector(distribution)) is None:  # A mixture has none.
        return distribution.log_survival_function(value)
    inside = tf.stop_gradient(onto.forward(tf.zeros_like(value)))
    is_inside = tf.math.is_finite(onto.inverse(value))
    safe = tf.where(is_inside, value, inside)
    start = onto.inverse(safe)
    rises = onto.forward(tf.ones_like(value)) > inside
    is_far = is_inside & rises & (distribution.log_survival_function(safe) < _FAR)
    # Each branch is given a value at which its gradient is finite, where it is not the one used.
    low = tf.stop_gradient(onto.forward(tf.minimum(start, 0) - 10))
    near = distribution.log_survival_function(tf.where(is_far, low, safe))

    def log_density(free: tf.Tensor) -> tf.Tensor:
        return distribution.log_prob(onto.forward(free)) + onto.forward_log_det_jacobian(free, 0)

    found = tf.where(is_far, _log_area(log_density, start), near)
    return tf.where(is_inside, found, tf.math.log(tf.cast(value <= inside, value.dtype)))


def _log_area(log_density: Callable[[tf.Tensor], tf.Tensor], start: tf.Tensor) -> tf.Tensor:
    """The log of the area above `start`, under a density that decreases from there."""
    with tf.GradientTape() as tape:
        tape.watch(point := tf.identity(start))
        height = log_density(point)
    slope = tf.abs(tape.gradient(height, point, unconnected_gradients="zero"))
    log_scale = -tf.math.log(tf.stop_gradient(tf.maximum(slope, 1e-12)))
    log_nodes, log_weights = (
        tf.constant(each.reshape(-1, *[1] * start.shape.rank), start.dtype)
        for each in (_LOG_NODES, _LOG_WEIGHTS)
    )
    points = start + tf.exp(log_scale + log_nodes)
    counts = log_density(points) > height - _TAIL_NATS  # Farther out it may overflow.
    terms = log_density(tf.where(counts, points, start)) + log_weights
    return log_scale + tf.reduce_logsumexp(tf.where(counts, terms, terms.dtype.min), 0)


def is_contradicted(
    distribution: tfd.Distribution,
    weights: tf.Tensor,
    values: tf.Tensor,
    at_most: tf.Tensor,
    below: tf.Tensor,
) -> tf.Tensor:
    """By target, whether samples deny that P(Y <= value) >= `at_most` or P(Y < value) <= `below`.

    Some of TFP's CDFs are wrong for some parameters, as that of a von Mises is off its centre. The
    allowance for chance is Bernstein's bound, which holds for any distribution and sample size.

    Y is the mixture of the draws, which lead the distribution's batch and have the `weights`,
    `[draws, 1]`. The other arguments broadcast to `[values, targets]`.
    """
    draws, targets = tf.shape(weights)[0], tf.shape(values)[1]
    share_of_all = _SAMPLES_IN_ALL // tf.maximum(targets, 1)
    count = (tf.minimum(share_of_all, _SAMPLES_PER_TARGET) - 1) // draws + 1
    count = tf.maximum(count, 1)
    try:
        samples = distribution.sample(count, seed=tf.constant([0, 0]))
    except NotImplementedError:  # The user's own CDF is then all that defines it.
        return tf.zeros([targets], tf.bool)
    dtype = samples.dtype if samples.dtype.is_floating else tf.float32
    samples = tf.reshape(tf.stop_gradient(tf.cast(samples, dtype)), [count, draws, targets])

    def share_where(compare: Callable[..., tf.Tensor], bounds: tf.Tensor) -> tf.Tensor:
        def of_one(bound: tf.Tensor) -> tf.Tensor:
            hits = tf.reduce_sum(tf.cast(compare(samples, bound), dtype), 0)
            return tf.reduce_sum(weights * tf.cast(hits, weights.dtype), 0)

        found = tf.map_fn(of_one, tf.cast(bounds, dtype), fn_output_signature=weights.dtype)
        return found / tf.cast(count, weights.dtype)

    # Samples and quantiles are rounded, so a sample that near a value counts in the CDF's favour.
    values, at_most, below = map(tf.stop_gradient, (values, at_most, below))
    rounding = 4 * (values - _special.just_below(values, dtype))
    if kinds_in(distribution) != {CONTINUOUS}:  # TFP matches atoms to an absolute tolerance too.
        rounding += 32 * np.finfo(dtype.name).eps
    too_low = share_where(tf.less, values - rounding)
    too_high = share_where(tf.greater, values + rounding)
    claims = tf.stack([tf.broadcast_to(each, tf.shape(values)) for each in (below, 1 - at_most)])
    errors = tf.stack([too_low, too_high]) - claims
    weight_of_one = tf.reduce_max(weights) / tf.cast(count, weights.dtype)
    is_wrong = tf.reduce_any(_is_beyond_chance(errors, claims, weight_of_one), [0, 1])

    # Where each target has few samples, an error that the others share shows in their mean.
    error, claim = tf.reduce_mean(ops.where(is_wrong, 0, errors), -1), tf.reduce_mean(claims, -1)
    vectors = tf.reduce_prod(distribution.batch_shape_tensor()) // draws  # They are independent.
    is_shared = _is_beyond_chance(error, claim, weight_of_one / tf.cast(vectors, weights.dtype))
    return is_wrong | tf.reduce_any(is_shared)


def _is_beyond_chance(error: tf.Tensor, probability: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Bernstein's bound. `weight` is the largest weight of one sample."""
    variance = weight * tf.maximum(probability * (1 - probability), 0)
    return error > _HARMLESS_ERROR + tf.sqrt(2 * _NATS * variance) + 2 / 3 * _NATS * weight
