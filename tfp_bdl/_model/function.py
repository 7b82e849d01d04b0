"""A model as a function of its weights."""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import keras
import tensorflow as tf

from tfp_bdl._backend import graphs, keras_internals, tensorflow_internals
from tfp_bdl._base import noise
from tfp_bdl._base.types import Nest
from tfp_bdl._base.warning import warn
from tfp_bdl._model import mc_dropout, one_draw, substitution
from tfp_bdl._model.blueprint import Blueprint
from tfp_bdl._model.held_dropout import HeldDropout
from tfp_bdl._model.linearizing import linearized_heads
from tfp_bdl.likelihoods import _targets

# Keras's seed generators fold their number into the key from here on, clear of our own layers.
_FIRST_GENERATOR = 2**31

_Made = TypeVar("_Made")


class Outputs(NamedTuple):
    """One forward pass: for each head, its values and its padding mask, which may be None."""

    values: list[Any]
    masks: list[Any]


class ModelFunction:
    """Runs a model, as it is now, in inference mode on given weights.

    It neither changes the model nor follows later edits of it, and threads may share it. It is
    traced once for all weights, keys and batch sizes. `many_draws.Runner` runs the trace.

    Args:
        model: A built model.
        dropout: Which of its dropout is to act where it does in training. The rest acts only where
            it is called with `training=True`. The key determines the masks.
        linearized: The positions of the weights in which to linearise it. A deviation for each
            then follows `model.weights` among the arguments.

    Attributes:
        model: A shallow copy, to be called or looked at. `blueprint` is what saves it.
        structure: The nest in which the model returns its outputs; known after the first call.
        is_squashed: Per head, whether it ends in a softmax or sigmoid; likewise.
        options: The keyword arguments, as JSON.
        slots: For each weight that it takes, a variable of that shape and dtype.
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        dropout: mc_dropout.Scope = False,
        linearized: Sequence[int] = (),
    ) -> None:
        self.model, self.blueprint = keras_internals.shallow_copy(model), Blueprint.of(model)
        self.dropout, self.linearized = dropout, tuple(linearized)
        self.options = {"dropout": dropout} | (
            {"linearized": list(linearized)} if linearized else {}
        )
        self.is_eager = bool(getattr(model, "run_eagerly", False)) and not linearized
        self.uses_xla = bool(getattr(model, "jit_compile", False))
        self.variables = list(model.weights)
        self.slots = [*self.variables, *(self.variables[i] for i in linearized)]
        self.structure: Nest = None
        self.is_squashed: list[bool] = []
        self._running, inner = mc_dropout.substituted(self.model, dropout)
        self._random = [*one_draw.random_layers(self._running), *inner]
        self._dropouts = [each for each in self._random if isinstance(each, HeldDropout)]
        if not dropout:  # Stored keys count only the variational layers then.
            self._random.sort(key=self._dropouts.__contains__)
        self._forced: list[list[bool]] | None = None if dropout else [[] for _ in self._dropouts]
        weights = set(map(id, self.variables))
        self._generators = [v for v in self._running.variables if id(v) not in weights]
        self._traces: dict[bool, list[tuple[Nest, graphs.Program]]] = {False: [], True: []}
        self._kept: dict[Hashable, Any] = {}
        self._tracing = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.blueprint.portable(), self.dropout, self.linearized)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It never changes.

    def __call__(self, weights: Mapping[int, tf.Tensor], x: Nest, key: tf.Tensor) -> Outputs:
        """One eager pass. `weights` are by position in `model.weights`, and `x` holds tensors.

        `key`, a `uint32[2]`, determines what the model's random layers draw.
        """
        with tf.GradientTape() as tape:
            outputs = self.forward([weights[i] for i in sorted(weights)], x, key)
        self.refuse_live(tape.watched_variables(), weights)
        return outputs

    def program_for(self, x: Nest, *, xla: bool | None = None) -> graphs.Program:
        """The trace of `(weights, x, key)`, for inputs or specs like `x`."""
        xla = self.uses_xla and not self.strategy() if xla is None else xla
        specs = tf.nest.map_structure(_batch_spec, x)
        return self.kept((repr(specs), xla), lambda: self._traced_for(specs, xla))

    def as_arguments(self, own: dict[int, Any], shared: Mapping[int, Any]) -> dict[int, Any]:
        """A draw's own weights, by slot. A linearised function takes them as deviations."""
        deviations = [own[i] - shared[i] for i in self.linearized]
        others = {i: value for i, value in own.items() if i not in self.linearized}
        return others | dict(enumerate(deviations, len(self.variables)))

    def kept(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """What `make` gave the first time that it was asked for under this key."""
        with self._tracing:
            if key not in self._kept:
                self._kept[key] = make()
            return self._kept[key]

    def refuse_live(self, read: Sequence[tf.Variable], weights: Mapping[int, Any]) -> None:
        """A variable that the model reads for itself does no harm while it has the draws' value."""
        live = substitution.among(self.variables, read) if read else []
        if stale := [i for i in live if tf.reduce_any(self.variables[i].value != weights[i])]:
            raise substitution.live_weights_error([self.variables[i] for i in stale])

    def strategy(self) -> tf.distribute.Strategy | None:
        """The one to spread batches over, if any: the current one, or else the model's."""
        strategy = getattr(self.model, "distribute_strategy", None)
        if strategy is None or tf.distribute.has_strategy():
            strategy = tf.distribute.get_strategy()
        if strategy.num_replicas_in_sync == 1:
            return None
        return strategy if len(strategy.extended.worker_devices) > 1 else None

    @functools.cached_property
    def tables(self) -> list[Any]:
        """The lookup tables, and resources like them, that the layers hold."""
        layers = keras_internals.all_layers(self.model)
        held = keras.tree.flatten([list(vars(layer).values()) for layer in layers])
        return tensorflow_internals.resources_in(v for v in held if not isinstance(v, keras.Layer))

    def forward(self, weights: Sequence[tf.Tensor], x: Nest, key: tf.Tensor) -> Outputs:
        """The pass itself, for a caller that traces it and checks what it reads."""
        weights, deviations = weights[: len(self.variables)], weights[len(self.variables) :]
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
        masks = [keras_internals.mask_of(head) for head in heads]
        if deviations:
            heads = linearized_heads(heads, [weights[i] for i in self.linearized], deviations)
        return Outputs([tf.cast(h, tf.float32) if _is_half(h) else h for h in heads], masks)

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

    def _traced_for(self, specs: Nest, xla: bool) -> graphs.Program:
        traces, exact = self._traces[xla], specs
        for traced_specs, program in traces:
            widened = _widen(traced_specs, specs)
            if widened == traced_specs:
                return program
            specs = specs if widened is None else widened  # Lengths vary: trace once for all.
        weights = [tf.TensorSpec(variable.shape, variable.dtype) for variable in self.slots]
        function = tf.function(self.forward, jit_compile=xla)

        def trace(specs: Nest) -> graphs.Program:
            traced = function.get_concrete_function(weights, specs, tf.TensorSpec([2], tf.uint32))
            return graphs.Program(traced, self.tables)

        try:
            traces.append((specs, trace(specs)))
        except (TypeError, ValueError):
            if specs == exact:
                raise
            # The model needs to know the lengths.
            traces.append((exact, trace(exact)))
        return traces[-1][1]


def _unpickled(
    blueprint: Blueprint, dropout: mc_dropout.Scope, linearized: Sequence[int] = ()
) -> ModelFunction:
    return ModelFunction(blueprint.unpickle(), dropout=dropout, linearized=linearized)


def _is_half(tensor: tf.Tensor) -> bool:
    return tensor.dtype in (tf.float16, tf.bfloat16)


def for_any_batch(function: Any, batch: Nest, *others: Nest) -> Nest:
    """Calls a `tf.function`, which is traced once for all numbers of examples in `batch`."""
    specs = tf.nest.map_structure(_batch_spec, batch)
    return function.get_concrete_function(specs, *others)(batch, *others)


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
