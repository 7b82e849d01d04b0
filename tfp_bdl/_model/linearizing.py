"""A network to first order in some of its weights."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tfp_bdl._backend import tangents, tensorflow_internals
from tfp_bdl.likelihoods import _targets


@tf.autograph.experimental.do_not_convert
def linearized_heads(
    heads: Sequence[tf.Tensor], weights: Sequence[tf.Tensor], deviations: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """The heads of a pass that is being traced, were its weights to move by the deviations.

    A last softmax, sigmoid, exponential or softplus stays as it is, to keep a head in its range.
    """
    endings = list(map(_targets.ending_of, heads))
    raw = [op.inputs[0] for ending in endings for op in ending if _targets.is_link(op)]
    raw += [head for head, ending in zip(heads, endings, strict=True) if not ending]
    changes = zip(raw, tangents.push_forward(raw, weights, deviations), strict=True)
    moved = {value.name: value if change is None else value + change for value, change in changes}
    for operation in itertools.chain(*endings):
        inputs = [moved.get(tensor.name, tensor) for tensor in operation.inputs]
        copy = tensorflow_internals.copy_operation(operation, inputs)
        moved[operation.outputs[0].name] = copy.outputs[0]
    return [moved[head.name] for head in heads]
