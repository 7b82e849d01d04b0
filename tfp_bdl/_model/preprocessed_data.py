"""Running a model's preprocessor on batches of arrays, before anything is traced.

So a tokenizer stays out of XLA and JAX, and targets that a preprocessor makes or resizes, as a
language model's or a segmenter's does, are the ones that are scored.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, late, ops
from tfp_bdl._base import Inputs, Nest, Targets, silenced
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._graph import graphs
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import adapted, blueprint, preprocessing
from tfp_bdl._model.blueprint import copy_model

# MERGED preprocessed_data


# It marks the inputs, and leaves a batch that is marked already as it is.
Preprocess: TypeAlias = Callable[[Rows], Rows]


def preprocessor_of(
    model: keras.Layer, values: Mapping[int, Any] | None = None, seeds: Iterator[int] | None = None
) -> Preprocess:
    """It neither changes the model nor reads it later, when `fit` on JAX may have emptied it.

    `values` replace weights, by position in `model.weights`. With `seeds`, one for each batch, it
    runs as in training, where layers augment the data.
    """
    if not preprocessing.has_preprocessor(model):
        return lambda rows: rows
    preprocessing.build(layers := preprocessing.preprocessor_layers(model))
    copy, all_weights = keras_internals.shallow_copy(model), list(model.weights)
    given = {id(all_weights[i]): value for i, value in (values or {}).items()}
    weights, variables = (layers[0].weights, layers[0].variables) if layers else ([], [])
    state = [(v, np.array(given[id(v)] if id(v) in given else v.numpy())) for v in weights]
    generators = [v for v in variables if all(v is not weight for weight in weights)]
    with keras.StatelessScope(state):
        adapted.refresh_normalization(copy)

    def preprocess(rows: Rows) -> Rows:
        if preprocessing.is_marked(rows.x):
            return rows
        rng = np.random.default_rng(0 if seeds is None else next(seeds))
        seeded = [(v, ops.cast(rng.integers(2**30, size=v.shape), v.dtype)) for v in generators]
        with keras.StatelessScope(state + seeded):
            found = streams.as_batch(*preprocessing.run(copy, rows, training=seeds is not None))
        return found._replace(x=preprocessing.mark_preprocessed(found.x))

    return preprocess


def preprocessor_seeds(seed: int, first_step: int = 0) -> Iterator[int]:
    """For `preprocessor_of`. A run that resumes at a step augments as if it had never stopped."""
    return (blueprint.derive_seed(seed, step) for step in itertools.count(first_step))


def preprocess_all(preprocessors: Sequence[Preprocess], rows: Rows) -> Rows:
    """A batch for several models. If they disagree on the inputs, each is to run its own."""
    first, *others = (preprocess(rows) for preprocess in preprocessors)
    if all(_are_equal(first, other) for other in others):
        return first
    keep_targets = all(_are_equal(rows[1:], each[1:]) for each in (first, *others))
    if keep_targets and not preprocessing.holds_text(rows.x):
        return rows
    raise ValueError(
        "Merged models must preprocess text and targets alike. Take `predict_draws` of each, and "
        "give the joined outputs to `Prediction`."
    )


def preprocess_call(
    model: keras.Layer, batches: Iterable[Rows], seeds: Iterator[int] | None = None
) -> Iterator[Rows]:
    """Unmarked batches, for code that calls the model itself, as `keras.Model.fit` does."""
    found = map(preprocessor_of(model, seeds=seeds), batches)
    return (rows._replace(x=preprocessing.unmark_preprocessed(rows.x)) for rows in found)


def preprocessed_pairs(
    model: keras.Layer, x: Inputs, y: Targets, batch_size: int
) -> Iterator[tuple[Nest, Nest]]:
    """As `streams.pairs`, with marked inputs."""
    preprocess = preprocessor_of(model)
    for pair in streams.pairs(x, y, batch_size):
        if (rows := preprocess(Rows(*pair))).sample_weight is not None:
            raise ValueError(
                "The model's preprocessor gives sample weights, which are not supported here."
            )
        yield rows.x, rows.y


def _are_equal(first: Nest, second: Nest) -> bool:
    ours, theirs = (keras.tree.flatten_with_path(tuple(each)) for each in (first, second))
    same_paths = [path for path, _ in ours] == [path for path, _ in theirs]
    return same_paths and arrays.digest(first) == arrays.digest(second)


# MERGED preprocessing_layer:
# A task's preprocessor as the first step of a Keras model, which then takes the raw inputs.


_BY_HAND = "Set `model.preprocessor = None`, and preprocess the data yourself."


@keras.saving.register_keras_serializable("tfp_bdl")
class Preprocessing(keras.Layer):
    """Runs a preprocessor, and gives its results in the order of a network's inputs.

    Its config has their `shapes` and `dtypes`, because a tokenizer cannot run until Keras has
    loaded its vocabulary. If the preprocessor gives a dict, `keys` are the ones to take.
    """

    def __init__(
        self,
        preprocessor: Any,
        shapes: Sequence[Sequence[int | None]],
        dtypes: Sequence[str],
        keys: Sequence[str] | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.preprocessor = preprocessor
        self._results = lambda: (shapes, dtypes, keys)  # Keras would track the lists.
        self.supports_jit = not _reads_text(keras_internals.all_layers(self))
        self.built = True

    def call(self, inputs: Nest) -> list[Any]:
        found, (_, dtypes, keys) = self.preprocessor(inputs), self._results()
        parts = keras.tree.flatten(found) if keys is None else [found[key] for key in keys]
        return [ops.cast(part, dtype) for part, dtype in zip(parts, dtypes, strict=True)]

    def compute_output_spec(self, inputs: Nest) -> list[keras.KerasTensor]:
        return list(map(keras.KerasTensor, *self._results()[:2]))

    def get_config(self) -> dict[str, Any]:
        results = dict(zip(("shapes", "dtypes", "keys"), self._results(), strict=True))
        preprocessor = keras.saving.serialize_keras_object(self.preprocessor)
        return {"name": self.name, "preprocessor": preprocessor, **results}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        preprocessor = keras.saving.deserialize_keras_object(config["preprocessor"])
        return cls(**config | {"preprocessor": preprocessor})


def prepend_preprocessor(task: keras.Model, network: keras.Model) -> keras.Model:
    """`network` is a copy of a task's graph. It is put behind a copy of any preprocessor."""
    if not preprocessing.has_preprocessor(task):
        return network
    inputs = raw_inputs(task, network.input)
    if (
        not preprocessing.preprocessor_layers(task)
        or inputs is None
        or _traced(task, inputs).y is not None
    ):
        raise ValueError(
            "The model's preprocessor cannot become a layer of its copy: it makes targets, or "
            f"takes other inputs than a text or the model's own arrays. {_BY_HAND}"
        )
    preprocessor = copy_model(task.preprocessor)
    preprocessing.build(keras_internals.all_layers(preprocessor))
    taken = keras.tree.flatten(network.input)
    keys = sorted(network.input) if isinstance(network.input, dict) else None
    layer = Preprocessing(
        preprocessor, [list(each.shape) for each in taken], [each.dtype for each in taken], keys
    )
    outputs = network(keras.tree.pack_sequence_as(network.input, layer(inputs)))
    return keras.Model(inputs, outputs, name=f"preprocessed_{network.name}")


def raw_inputs(model: keras.Layer, taken: Nest) -> Nest:
    """New `keras.Input`s for a model whose `call` takes `taken`; None if they cannot be told.

    They are a text for each example, or like `taken`. Images that are resized may have any size.
    """

    def like(tensor: keras.KerasTensor, *, is_resized: bool) -> keras.KerasTensor:
        if not is_resized or len(tensor.shape) != 4:
            return keras.Input(tensor.shape[1:], dtype=tensor.dtype)
        is_first = keras.config.image_data_format() == "channels_first"
        shape = (tensor.shape[1], None, None) if is_first else (None, None, tensor.shape[3])
        return keras.Input(shape, dtype="float32")

    if _reads_text(preprocessing.preprocessor_layers(model)):
        if not late.ON_TENSORFLOW:
            raise NotImplementedError(
                "JAX cannot trace text, so a tokenizer cannot be a part of a model there. "
                f"{_BY_HAND} Or set KERAS_BACKEND=tensorflow."
            )
        return keras.Input((), dtype="string", name="text")
    for is_resized in (True, False) if taken is not None else ():
        inputs = keras.tree.map_structure(lambda t, r=is_resized: like(t, is_resized=r), taken)
        with contextlib.suppress(Exception), silenced():  # The user's code may need other inputs.
            pairs = zip(*map(keras.tree.flatten, (_traced(model, inputs).x, taken)), strict=True)
            if all(_fits(found.shape, wanted.shape) for found, wanted in pairs):
                return inputs
    return None


def _traced(model: keras.Layer, inputs: Nest) -> Rows:
    """What the preprocessor gives, as values of a graph."""
    preprocessing.build(preprocessing.preprocessor_layers(model))
    copy = keras_internals.shallow_copy(model)
    specs = keras.tree.map_structure(lambda each: compiling.spec(each.shape, each.dtype), inputs)

    def run(x: Nest) -> Rows:
        return preprocessing.run(copy, Rows(x), training=False)

    return graphs.Program(run, [keras.tree.lists_to_tuples(specs)], autograph=True).outputs


def _fits(shape: Sequence[int | None], wanted: Sequence[int | None]) -> bool:
    return all(size in (None, own) for own, size in zip(shape[1:], wanted[1:], strict=True))


def _reads_text(layers: Sequence[keras.Layer]) -> bool:
    kinds = keras.layers.TextVectorization | keras.layers.StringLookup
    return any(hasattr(layer, "tokenize") or isinstance(layer, kinds) for layer in layers)
