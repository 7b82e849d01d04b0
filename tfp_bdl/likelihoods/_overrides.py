"""Reading a user's `log_prob` or `call`.

The hazard is targets `[n]` against outputs `[n, 1]`. Broadcasting pairs every target with every
output, and a sum over the last axis then hides it.
"""

import contextlib
from collections.abc import Callable

import tensorflow as tf

from tfp_bdl._base.warning import silenced
from tfp_bdl.likelihoods import _targets

_EXAMPLES = 1009  # No other axis is likely to be this long.

LogProb = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
Reshaping = Callable[[tf.Tensor], tf.Tensor]


def as_losses(terms: tf.Tensor) -> tf.Tensor:
    """One for each example. If an override hands them on, a mask can still reach their terms."""
    losses = -_targets.sum_per_example(terms)
    losses.tfp_bdl_terms = terms
    return losses


def as_terms(losses: tf.Tensor) -> tf.Tensor:
    return losses.tfp_bdl_terms if hasattr(losses, "tfp_bdl_terms") else -losses


def reshaping_for(log_prob: LogProb, y: tf.Tensor, outputs: tf.Tensor) -> Reshaping:
    """Targets stay as they were given, unless a last axis of length 1 is all that is amiss."""
    options: list[Reshaping] = [tf.identity]
    if y.shape[1:].is_compatible_with(outputs.shape[1:-1]):
        options.append(_with_unit_axis)
    if y.shape[1:][-1:] == [1]:
        options.append(_without_unit_axis)
    for option in options:
        is_sound = _keeps_examples_apart(log_prob, option, y, outputs)
        if is_sound or (is_sound is None and option is tf.identity):
            return option
    raise ValueError(_message(y, outputs))


def checked(terms: tf.Tensor, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """All that can be seen of code that cannot be traced."""
    most = [each.shape.num_elements() for each in (y, outputs)]
    is_larger = None not in most and (terms.shape.num_elements() or 0) > max(most)
    if is_larger or not terms.shape[:1].is_compatible_with(outputs.shape[:1]):
        raise ValueError(f"{_message(y, outputs)}, which gave the shape {terms.shape}")
    return terms


def _keeps_examples_apart(
    log_prob: LogProb, reshape: Reshaping, y: tf.Tensor, outputs: tf.Tensor
) -> bool | None:
    """Whether no tensor in its trace has two axes of examples; None if it cannot be traced."""
    specs = [tf.TensorSpec([_EXAMPLES, *each.shape[1:]], each.dtype) for each in (y, outputs)]
    function = tf.function(lambda y, outputs: log_prob(reshape(y), outputs), autograph=False)
    with contextlib.suppress(Exception), silenced(), tf.init_scope():
        operations = function.get_concrete_function(*specs).graph.get_operations()
        shapes = [tensor.shape for each in operations for tensor in each.outputs]
        is_ambiguous = any(_EXAMPLES in spec.shape[1:] for spec in specs)
        return is_ambiguous or all(list(s).count(_EXAMPLES) < 2 for s in shapes if s.rank)
    return None


def _with_unit_axis(y: tf.Tensor) -> tf.Tensor:
    return y[..., tf.newaxis]


def _without_unit_axis(y: tf.Tensor) -> tf.Tensor:
    return y[..., 0]


def _message(y: tf.Tensor, outputs: tf.Tensor) -> str:
    return (
        "A likelihood's `log_prob` or `call` must give a value for each example, or for each of "
        "its targets, and not broadcast one example against another. Received: "
        f"y.shape={y.shape} and outputs.shape={outputs.shape}"
    )
