"""A network to first order in some of its weights."""

import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfp_bdl._backend import programs
from tfp_bdl._backend.on_tensorflow import internals, tangents
from tfp_bdl._base.types import Nest


def linearized(
    run: Callable[[list[tf.Tensor]], tuple[list[tf.Tensor], Nest]],
    weights: list[tf.Tensor],
    deviations: dict[int, tf.Tensor],
) -> tuple[list[tf.Tensor], Nest]:
    """The heads and masks of `run(weights)`, were some weights to move by the deviations.

    A last softmax, sigmoid, exponential or softplus stays as it is, to keep a head in its range.
    """
    heads, masks = run(weights)
    return _moved(heads, [weights[i] for i in deviations], list(deviations.values())), masks


@tf.autograph.experimental.do_not_convert
def _moved(
    heads: Sequence[tf.Tensor], weights: Sequence[tf.Tensor], deviations: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    raw = programs.before_endings(heads)
    changes = zip(raw, tangents.push_forward(raw, weights, deviations), strict=True)
    moved = {value.name: value if change is None else value + change for value, change in changes}
    for operation in itertools.chain(*map(programs.ending_of, heads)):
        inputs = [moved.get(tensor.name, tensor) for tensor in operation.inputs]
        moved[operation.outputs[0].name] = internals.copy_operation(operation, inputs).outputs[0]
    return [moved[head.name] for head in heads]
