"""What can be seen and done of a running `fit`, from its step and from its callbacks."""

from collections.abc import Callable
from typing import Any, Literal

import keras
import tensorflow as tf

from tfp_bdl._backend import keras_internals, probes, programs
from tfp_bdl._backend.on_tensorflow import internals
from tfp_bdl._backend.probes import FitCall, LostProbeError
from tfp_bdl._base.types import Nest


def training_batch() -> tf.Tensor | None:
    """A tensor with a row for each example in the batch of Keras's own `train_step`."""
    found = probes.locals_of("train_step", "data", thread=internals.thread_of_step())
    return None if found is None else probes.rows_of(found[0])


def batch_of_any_step() -> tf.Tensor | None:
    """As `training_batch`, but also of a user's `train_step`, if its graph can read it."""
    if (inputs := training_batch()) is not None:
        return inputs
    inputs = probes.rows_of(probes.step_data_of_tensorflow())
    if not isinstance(inputs, tf.Tensor) or not inputs.shape.rank:
        return None
    if tf.executing_eagerly():
        return inputs
    # A `tf.function` of the user's would keep this batch in its trace, for all later ones.
    graph, outer = tf.compat.v1.get_default_graph(), getattr(inputs, "graph", None)
    return inputs if graph is outer or internals.is_control_flow_in(graph, outer) else None


def is_in_train_step() -> bool:
    in_own = probes.locals_of("train_step") is not None
    return in_own or probes.step_data_of_tensorflow() is not None


def while_scoring(action: Callable[[], None]) -> None:
    """From a regularizer, it runs `action` inside `compute_loss`, where metrics can be updated."""
    action()


def is_squashed(outputs: Any) -> bool:
    """Whether they came from a softmax or a sigmoid, as far as can be seen."""
    return keras_internals.is_squashed(outputs) or (
        tf.is_symbolic_tensor(outputs) and programs.is_squashed(outputs)
    )


def mask_in_metric(outputs: Any) -> tf.Tensor | None:
    """That of a head which a metric is given."""
    return keras_internals.mask_of(outputs)


def build(model: keras.Model, fit: FitCall) -> None:
    """Makes the variables of the model and its optimizer, which `fit` may leave until a step."""
    if not all(layer.built for layer in keras_internals.all_layers(model)):
        build_for(model, _element_spec(fit))
    elif not model.optimizer.built:
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)


def output_specs(model: keras.Model, fit: FitCall) -> Nest:
    """Things with the shapes of the model's outputs on the data of `fit`."""
    x_spec = keras.utils.unpack_x_y_sample_weight(internals.of_one_replica(_element_spec(fit)))[0]
    if model.run_eagerly:  # It may not be traceable.
        return model(tf.nest.map_structure(_zeros_for, x_spec), training=False)
    is_training = model.distribute_strategy.num_replicas_in_sync == 1  # Else it needs a replica.
    forward = tf.function(lambda x: model(x, training=is_training))
    return forward.get_concrete_function(x_spec).structured_outputs


def note_step() -> None:
    """Called in a training step, for `has_added_loss`."""


def has_added_loss(model: keras.Model) -> bool:
    """Whether `add_loss` was called in the latest step, as activity regularizers do."""
    return any(layer._losses for layer in keras_internals.all_layers(model))


def recover(fit: FitCall) -> None:
    """Gives the variables back any values that a failing `fit` has taken from them."""


def build_for(model: keras.Model, element_spec: Nest) -> None:
    """Builds the model, and its loss, metrics and optimizer, without reading a batch."""
    with model.distribute_strategy.scope():
        model._symbolic_build(data_batch=internals.of_one_replica(element_spec))


def replace_peek(model: keras.Model, build: Callable[[Any], None]) -> None:
    """Under a strategy, `fit` and `evaluate` call `build(dataset)` and do not peek at a batch."""
    if not hasattr(model, "_maybe_symbolic_build"):
        raise LostProbeError("where `fit` peeks at the data")

    def maybe_build(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is None or model._distribute_strategy is None:
            type(model)._maybe_symbolic_build(model, iterator, data_batch)
        else:
            build(iterator.data_adapter.get_tf_dataset())

    model._maybe_symbolic_build = maybe_build


def side_of_peek() -> Literal["before", "after"] | None:
    """Where `fit` is, for a dataset that it asks for its cardinality.

    Under a strategy `fit` peeks at a batch, to build the model. It asks just before, as it makes
    its private iterator, and just after, as it resets that.
    """
    if (found := probes.callee_of_fit()) is None:
        return None
    model, callee, names = found
    is_default = model.distribute_strategy is tf.distribute.get_strategy()
    if (tf.distribute.has_strategy() or not is_default) and not {
        "TFEpochIterator",
        "reset",
    } <= names:
        raise LostProbeError("where `fit` peeks at the data, which would shift its order,")
    if callee == "TFEpochIterator.__init__":
        return "before"
    return "after" if callee.endswith("EpochIterator.reset") else None


def _element_spec(fit: FitCall) -> Nest:
    """Of a batch. For arrays, Keras builds a whole input pipeline to answer."""
    if isinstance(fit.x, tf.data.Dataset):
        return fit.x.element_spec
    return fit.ask_adapter(lambda adapter: adapter.get_tf_dataset().element_spec)


def _zeros_for(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.zeros([size or 1 for size in spec.shape], spec.dtype)
