"""A network to first order in some of its weights."""

from collections.abc import Sequence

import tensorflow as tf

from tfp_bdl._backend import tangents, tensorflow_internals
from tfp_bdl.likelihoods import _targets


def linearized_heads(
    heads: Sequence[tf.Tensor], weights: Sequence[tf.Tensor], deviations: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """The heads of a pass that is being traced, were its weights to move by the deviations.

    A last softmax or sigmoid stays as it is, so that probabilities remain probabilities.
    """
    endings = list(map(_targets.from_logits_to, heads))
    raw = [end[0].inputs[0] if end else head for head, end in zip(heads, endings, strict=True)]
    moved = []
    changes = tangents.push_forward(raw, weights, deviations)
    for value, change, ending in zip(raw, changes, endings, strict=True):
        value = value if change is None else value + change
        for operation in ending:
            inputs = [value, *operation.inputs[1:]]
            [value] = tensorflow_internals.copy_operation(operation, inputs).outputs
        moved.append(value)
    return moved
