"""Reading and steering a running `fit` on TensorFlow, from its step and from its callbacks."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import compiling, replicas
from tfp_bdl._base import Nest
from tfp_bdl._graph import programs
from tfp_bdl._keras import keras_internals, probes
from tfp_bdl._keras.probes import FitCall, LostProbeError


def training_batch() -> tf.Tensor | None:
    """A tensor with a row for each example in the batch of Keras's own `train_step`."""
    found = probes.locals_of("train_step", "data", thread=replicas.thread_of_step())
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
    return inputs if graph is outer or compiling.is_in_control_flow_of(graph, outer) else None


def is_in_train_step() -> bool:
    in_own = probes.locals_of("train_step") is not None
    return in_own or probes.step_data_of_tensorflow() is not None


def is_in_trace_of_step(tensor: tf.Tensor) -> bool:
    """Whether the tensor is computed in a model's step itself, not in a nested function or loop.

    Only then does `autodiff.count_gradients` know of every gradient that may be taken through it.
    """
    data = probes.step_data(probes.STEPS)
    data = probes.step_data_of_tensorflow() if data is None else data
    batch = [each for each in tf.nest.flatten(data, expand_composites=True) if tf.is_tensor(each)]
    return bool(batch) and getattr(batch[0], "graph", None) is compiling.current_trace()


def fit_of_step() -> FitCall | None:
    """As `probes.running_fit`, but also on the thread of a replica."""
    is_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    fit = probes.running_fit()
    return probes.running_fit(threading.main_thread()) if fit is None and is_replica else fit


def variables_of_step(
    model: keras.Model, arguments: Sequence[Any]
) -> contextlib.AbstractContextManager[Any]:
    """A scope in which the model's variables have the values of `train_step(*arguments)`."""
    return contextlib.nullcontext()


def can_assign(value: Any) -> bool:
    """Whether a variable can take this value. One of JAX's traces needs a stateless scope."""
    return True


def may_have_shards(model: keras.Model) -> bool:
    """Whether other processes train the model too, perhaps each on its own shard of the data."""
    return replicas.Workers(model).are_several


def start_alike(variables: Sequence[keras.Variable]) -> None:
    """Gives every worker the chief's initial values, as a strategy does by itself."""


def require_whole(variables: Sequence[keras.Variable]) -> None:
    """Refuses variables of which a worker holds only a shard, which happens only on JAX."""


def assigning_alone(variables: Sequence[keras.Variable]) -> contextlib.AbstractContextManager[None]:
    """A scope in which a worker assigns to its own copies. `copy_from_chief` must follow it."""
    return contextlib.nullcontext()


def protect_weights(model: keras.Model) -> None:
    """Keeps the weights through an error or Ctrl-C in `fit`, which only JAX would lose them to."""


def reshuffle(fit: FitCall, seed_of_pass: Callable[[], int]) -> None:
    """Gives each further pass over the arrays of `fit` the order that its seed sets.

    Keras builds its pipeline once, with one order for all epochs.
    """
    iterator, strategy = fit.epoch_iterator, fit.model.distribute_strategy
    if not hasattr(iterator, "_get_iterator"):
        raise LostProbeError("where `fit` starts a pass over the data")
    size, is_even = fit.ask_adapter(lambda each: (each.batch_size, not each.has_partial_batch))
    adapter = iterator.data_adapter

    @functools.cache
    def rows() -> tf.data.Dataset:
        adapter._shuffle = False
        return adapter.get_tf_dataset().unbatch()

    def start_pass() -> Any:
        shuffled = rows().shuffle(size * adapter.num_batches, seed_of_pass())
        batches = shuffled.batch(size, drop_remainder=is_even).prefetch(1)
        return strategy.experimental_distribute_dataset(batches)

    iterator._get_iterator = start_pass


def while_scoring(action: Callable[[], None]) -> None:
    """Called from a regularizer, runs `action` inside `compute_loss`, where metrics can update."""
    action()


def is_probability(outputs: Any) -> bool:
    """Whether the outputs came from a softmax or a sigmoid, as far as can be seen."""
    return keras_internals.is_probability(outputs) or (
        tf.is_symbolic_tensor(outputs) and programs.is_probability(outputs)
    )


def mask_in_metric(outputs: Any) -> tf.Tensor | None:
    """The mask of a head that is passed to a metric."""
    return keras_internals.mask_of(outputs)


def build(model: keras.Model, fit: FitCall) -> None:
    """Makes the variables of the model and its optimizer, which `fit` may leave until a step."""
    if not all(layer.built for layer in keras_internals.all_layers(model)):
        build_for(model, _element_spec(fit))
    elif not model.optimizer.built:
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)


def output_specs(model: keras.Model, fit: FitCall) -> Nest:
    """Tensors or specs with the shapes of the model's outputs on the data of `fit`."""
    x_spec = keras.utils.unpack_x_y_sample_weight(replicas.specs_of_one(_element_spec(fit)))[0]
    if model.run_eagerly:  # It may not be traceable.
        return model(tf.nest.map_structure(_zeros_for, x_spec), training=False)
    is_training = model.distribute_strategy.num_replicas_in_sync == 1  # Else it needs a replica.
    forward = tf.function(lambda x: model(x, training=is_training))
    return forward.get_concrete_function(x_spec).structured_outputs


def note_step() -> None:
    """Called in a training step. On JAX it records what `has_added_loss` needs."""


def has_added_loss(model: keras.Model) -> bool:
    """Whether `add_loss` was called in the latest step, as activity regularizers do."""
    return any(layer._losses for layer in keras_internals.all_layers(model))


def refill_variables(fit: FitCall) -> None:
    """Refills the variables that a failing `fit` has emptied, which happens only on JAX."""


def must_run_eagerly(model: keras.Layer) -> bool:
    """Here a layer without `supports_jit` costs only XLA, and not the graph."""
    return bool(getattr(model, "run_eagerly", False))


def allow_compiling(model: keras.Model) -> None:
    """On JAX, lets a later `compile` trace Keras's image layers, and warns of what it cannot."""


def compile_steps(model: keras.Model) -> None:
    """As `allow_compiling`, for a model whose `fit` has begun."""


def build_for(model: keras.Model, element_spec: Nest) -> None:
    """Builds the model, and its loss, metrics and optimizer, without reading a batch."""
    with model.distribute_strategy.scope():
        model._symbolic_build(data_batch=replicas.specs_of_one(element_spec))


def replace_peek(model: keras.Model, build: Callable[[Any], None]) -> None:
    """Under a strategy, makes `fit` and `evaluate` call `build(dataset)` and not read a batch."""
    if not hasattr(model, "_maybe_symbolic_build"):
        raise LostProbeError("where `fit` peeks at the data")

    def maybe_build(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is None or model._distribute_strategy is None:
            type(model)._maybe_symbolic_build(model, iterator, data_batch)
        else:
            build(iterator.data_adapter.get_tf_dataset())

    model._maybe_symbolic_build = maybe_build


class WrappedDataset(tf.data.Dataset):
    """The given dataset, as a base for a subclass that sees what `fit` asks of it."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset
        super().__init__(dataset._variant_tensor)

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]


def side_of_peek() -> Literal["before", "after"] | None:
    """Tells a dataset's `cardinality` whether `fit` is just before or just after its peek.

    Under a strategy `fit` peeks at a batch, to build the model. It asks just before, as it makes
    its private iterator, and just after, as it resets that.
    """
    if (found := probes.callee_of_fit()) is None:
        return None
    model, callee, names = found
    if replicas.is_mirrored(model) and not {"TFEpochIterator", "reset"} <= names:
        raise LostProbeError("where `fit` peeks at the data, which would shift its order,")
    if callee == "TFEpochIterator.__init__":
        return "before"
    return "after" if callee.endswith("EpochIterator.reset") else None


def _element_spec(fit: FitCall) -> Nest:
    """The specs of a batch. For arrays, Keras builds a whole input pipeline to find them."""
    if isinstance(fit.x, tf.data.Dataset):
        return fit.x.element_spec
    return fit.ask_adapter(lambda adapter: adapter.get_tf_dataset().element_spec)


def _zeros_for(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.zeros([size or 1 for size in spec.shape], spec.dtype)
