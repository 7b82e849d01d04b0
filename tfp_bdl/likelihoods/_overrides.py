"""Reading a user's `log_prob` or `call`.

The hazard is targets `[n]` against outputs `[n, 1]`. Broadcasting pairs every target with every
output, and a sum over the last axis then hides it.
"""

import contextlib
from collections.abc import Callable

from tfp_bdl._backend import compiling
from tfp_bdl._base import Tensor, silenced
from tfp_bdl._graph import graphs
from tfp_bdl._keras import keras_internals
from tfp_bdl.likelihoods import _targets

_EXAMPLES = 1009  # No other axis is likely to be this long.

LogProb = Callable[[Tensor, Tensor], Tensor]
Reshaping = Callable[[Tensor], Tensor]


def as_losses(terms: Tensor) -> Tensor:
    """One for each example. If an override hands them on, a mask can still reach their terms."""
    losses = -_targets.sum_per_example(terms)
    keras_internals.leave_note(losses, "tfp_bdl_terms", terms)
    return losses


def as_terms(losses: Tensor) -> Tensor:
    terms = keras_internals.note_on(losses, "tfp_bdl_terms")
    return -losses if terms is None else terms


def reshaping_for(log_prob: LogProb, y: Tensor, outputs: Tensor) -> Reshaping:
    """Targets stay as they were given, unless a last axis of length 1 is all that is amiss."""
    options: list[Reshaping] = [_unchanged]
    if _targets.are_compatible(y.shape[1:], outputs.shape[1:-1]):
        options.append(_with_unit_axis)
    if list(y.shape[1:][-1:]) == [1]:
        options.append(_without_unit_axis)
    for option in options:
        is_sound = _keeps_examples_apart(log_prob, option, y, outputs)
        if is_sound or (is_sound is None and option is _unchanged):
            return option
    raise ValueError(_message(y, outputs))


def checked(terms: Tensor, y: Tensor, outputs: Tensor) -> Tensor:
    """All that can be seen of code that cannot be traced."""
    size, *most = (_targets.count_elements(each.shape) for each in (terms, y, outputs))
    is_larger = None not in most and (size or 0) > max(each or 0 for each in most)
    if is_larger or not _targets.are_compatible(terms.shape[:1], outputs.shape[:1]):
        raise ValueError(f"{_message(y, outputs)}, which gave the shape {terms.shape}")
    return terms


def _keeps_examples_apart(
    log_prob: LogProb, reshape: Reshaping, y: Tensor, outputs: Tensor
) -> bool | None:
    """Whether no tensor in its trace has two axes of examples; None if it cannot be traced."""
    with contextlib.suppress(Exception), silenced(), compiling.outside_trace():
        specs = [compiling.spec([_EXAMPLES, *each.shape[1:]], each.dtype) for each in (y, outputs)]
        program = graphs.Program(lambda y, outputs: log_prob(reshape(y), outputs), specs)
        shapes = [tensor.shape for each in program.operations for tensor in each.outputs]
        is_ambiguous = any(_EXAMPLES in spec.shape[1:] for spec in specs)
        return is_ambiguous or all(list(s).count(_EXAMPLES) < 2 for s in shapes if s)
    return None


def _unchanged(y: Tensor) -> Tensor:
    return y


def _with_unit_axis(y: Tensor) -> Tensor:
    return y[..., None]


def _without_unit_axis(y: Tensor) -> Tensor:
    return y[..., 0]


def _message(y: Tensor, outputs: Tensor) -> str:
    return (
        "A likelihood's `log_prob` or `call` must give a value for each example, or for each of "
        "its targets, and not broadcast one example against another. Received: "
        f"y.shape={y.shape} and outputs.shape={outputs.shape}"
    )
