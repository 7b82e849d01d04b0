"""A model as a function of its weights."""

import collections
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from tfp_bdl._backend import keras_internals, replicas
from tfp_bdl._base import noise
from tfp_bdl._base.types import Nest, TensorLike
from tfp_bdl._base.warning import warn
from tfp_bdl._model import mc_dropout, one_draw, substitution
from tfp_bdl._model.blueprint import Blueprint
from tfp_bdl.likelihoods import _targets

# Keras's seed generators fold their number into the key from here on, clear of our own layers.
_FIRST_GENERATOR = 2**31


class Outputs(NamedTuple):
    """One forward pass: for each head, its values and its padding mask, which may be None."""

    values: list[Any]
    masks: list[Any]


class ModelFunction:
    """Runs a model, as it is now, in inference mode on given weights.

    It neither changes the model nor follows later edits of it, and threads may share it. It is
    traced once for all weights, keys and batch sizes, and uses XLA if the model does. Under a
    strategy, the current one or else the model's, each batch is spread over this worker's replicas.

    Args:
        model: A built model.
        dropout: Whether its Dropout layers are to act where they do in training. Otherwise they
            act only where they are called with `training=True`. The key determines the masks.

    Attributes:
        model: A shallow copy, to be called or looked at. `blueprint` is what saves it.
        structure: The nest in which the model returns its outputs; known after the first call.
        is_squashed: Per head, whether it ends in a softmax or sigmoid; likewise.
    """

    def __init__(self, model: keras.Model, *, dropout: bool = False) -> None:
        self.model, self.blueprint = keras_internals.shallow_copy(model), Blueprint.of(model)
        self.dropout = dropout
        self.variables = list(model.weights)
        self.structure: Nest = None
        self.is_squashed: list[bool] = []
        self._running = mc_dropout.substituted(self.model)
        self._random = one_draw.random_layers(self._running)
        self._dropouts = [each for each in self._random if isinstance(each, mc_dropout.HeldDropout)]
        if not dropout:  # Stored keys count only the variational layers then.
            self._random.sort(key=self._dropouts.__contains__)
        self._forced: list[list[bool]] | None = None if dropout else [[] for _ in self._dropouts]
        weights = set(map(id, self.variables))
        self._generators = [v for v in self._running.variables if id(v) not in weights]
        self._traces: dict[Any, list[tuple[Any, Any]]] = collections.defaultdict(list)
        self._tracing = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.blueprint.portable(), self.dropout)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It never changes.

    def place(self, weights: list[tf.Tensor]) -> list[Any]:
        """The weights on every replica, so that they are not copied there for each batch."""
        strategy = self._strategy()
        return weights if strategy is None else [replicas.copies(strategy, w) for w in weights]

    def __call__(self, weights: Sequence[Any], x: Nest, key: TensorLike = (0, 0)) -> Outputs:
        """`weights` are in the order of `model.weights`, and `x` is a nest of tensors.

        `key`, two unsigned 32-bit words, determines what the model's random layers draw.
        """
        key = tf.convert_to_tensor(key, tf.uint32)
        if getattr(self.model, "run_eagerly", False):
            with tf.GradientTape() as tape:
                outputs = self._forward(weights, x, key)
            self._refuse_live(tape.watched_variables(), weights)
            return outputs
        with self._tracing:
            trace = self._traced_for(weights, x)
        self._refuse_live(trace.variables, weights)
        return trace(list(weights), x, key)

    def _refuse_live(self, read: Sequence[tf.Variable], weights: Sequence[Any]) -> None:
        """A variable that the model reads for itself does no harm while it has the draw's value."""
        live = substitution.among(self.variables, read) if read else []
        if stale := [i for i in live if tf.reduce_any(self.variables[i].value != weights[i])]:
            raise substitution.live_weights_error([self.variables[i] for i in stale])

    def _strategy(self) -> tf.distribute.Strategy | None:
        """The one to spread batches over, if any."""
        strategy = getattr(self.model, "distribute_strategy", None)
        if strategy is None or tf.distribute.has_strategy():
            strategy = tf.distribute.get_strategy()
        if strategy.num_replicas_in_sync == 1 or getattr(self.model, "run_eagerly", False):
            return None
        return strategy if len(strategy.extended.worker_devices) > 1 else None

    @tf.autograph.experimental.do_not_convert
    def _spread(self, weights: Sequence[Any], x: Nest, key: tf.Tensor) -> Outputs:
        def forward(x: Nest, weights: Sequence[tf.Tensor], key: tf.Tensor) -> Outputs:
            return self._forward(weights, x, key)

        return replicas.map_rows(self._strategy(), forward, x, weights, key)

    def _forward(self, weights: Sequence[tf.Tensor], x: Nest, key: tf.Tensor) -> Outputs:
        if self._forced is None:
            self._forced = self._dropout_in_training(weights, x, key)
        call = self._call(weights, x, key, self._forced, training=False)
        if self.dropout and not any(any(layer.calls.acted) for layer in self._dropouts):
            raise ValueError(
                "Every draw would be the same, because none of the model's Dropout layers both "
                "acts in training and is called in inference. Call them whatever `training` is, "
                "and not inside a part that is called with `training=False`."
            )
        if changed := [path for path in call.changed if path not in self._idle_generators]:
            warn(
                f"The model changes {changed} even in inference, so an example's outputs "
                "depend on its batch. A layer that is stateful, random, or called with "
                "`training=True` does that. Every batch starts from the same state."
            )
        outputs = call.outputs
        heads = keras.tree.flatten(outputs)
        self.structure = keras.tree.map_structure(lambda _: 0, outputs)
        self.is_squashed = [_targets.are_probabilities(head) for head in heads]
        return Outputs(
            [tf.cast(head, tf.float32) if _is_half(head) else head for head in heads],
            [keras_internals.mask_of(head) for head in heads],
        )

    @functools.cached_property
    def _idle_generators(self) -> set[str]:
        """A recurrent layer draws its dropout masks also where it does not use them."""
        layers = keras_internals.all_layers(self._running)
        cells = [each for each in layers if hasattr(each, "get_recurrent_dropout_mask")]
        return {variable.path for cell in cells for variable in cell.non_trainable_variables}

    def _call(
        self,
        weights: Sequence[tf.Tensor],
        x: Nest,
        key: tf.Tensor,
        forced: list[list[bool]],
        *,
        training: bool,
    ) -> substitution.Call:
        for layer, calls in zip(self._dropouts, forced, strict=True):
            layer.calls.start(calls)
        seeds = [
            tf.cast(noise.fold_in(key, number) // 2, generator.dtype)
            for number, generator in enumerate(self._generators, _FIRST_GENERATOR)
        ]
        variables, values = [*self.variables, *self._generators], [*weights, *seeds]
        with one_draw.holding(self._random, key):
            return substitution.call_with(
                self._running, variables, values, x, training=training, may_read_live=True
            )

    def _dropout_in_training(
        self, weights: Sequence[tf.Tensor], x: Nest, key: tf.Tensor
    ) -> list[list[bool]]:
        """For each dropout layer, in which of its calls it acts."""

        def train() -> None:
            self._call(weights, x, key, [[] for _ in self._dropouts], training=True)

        try:
            train() if tf.executing_eagerly() else tf.function(train).get_concrete_function()
        except Exception as error:  # It is the user's code, and may need more than inference does.
            warn(f"All Dropout layers act, since the model did not run in training mode: {error}")
            return [[True] for _ in self._dropouts]
        return [layer.calls.acted for layer in self._dropouts]

    def _traced_for(self, weights: Sequence[Any], x: Nest) -> Any:
        strategy = self._strategy()
        traces = self._traces[strategy]
        specs = tf.nest.map_structure(_batch_spec, x)
        exact = specs
        for traced_specs, trace in traces:
            widened = _widen(traced_specs, specs)
            if widened == traced_specs:
                return trace
            specs = specs if widened is None else widened  # Lengths vary: trace once for all.
        uses_xla = bool(getattr(self.model, "jit_compile", False))
        if strategy is None:
            function = tf.function(self._forward, jit_compile=uses_xla)
        else:
            function = tf.function(self._spread)
        weight_specs = [tf.type_spec_from_value(weight) for weight in weights]
        trace = functools.partial(
            function.get_concrete_function, weight_specs, key=tf.TensorSpec([2], tf.uint32)
        )
        try:
            traces.append((specs, trace(specs)))
        except (TypeError, ValueError):
            if specs == exact:
                raise
            # The model needs to know the lengths.
            traces.append((exact, trace(exact)))
        return traces[-1][1]


def _unpickled(blueprint: Blueprint, dropout: bool) -> ModelFunction:
    return ModelFunction(blueprint.unpickle(), dropout=dropout)


def _is_half(tensor: tf.Tensor) -> bool:
    return tensor.dtype in (tf.float16, tf.bfloat16)


def _batch_spec(tensor: tf.Tensor | None) -> tf.TensorSpec | None:
    return None if tensor is None else tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)


def _widen(first: Any, second: Any) -> Any:
    """Specs that cover both nests, or None if they differ in more than the lengths of axes."""

    def cover(a: tf.TensorSpec | None, b: tf.TensorSpec | None) -> tf.TensorSpec | None:
        if a == b:
            return a
        if a is None or b is None or a.dtype != b.dtype or a.shape.rank != b.shape.rank:
            raise ValueError
        return a.most_specific_common_supertype([b])

    try:
        return tf.nest.map_structure(cover, first, second)
    except (TypeError, ValueError):
        return None
