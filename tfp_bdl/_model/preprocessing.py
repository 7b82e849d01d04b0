"""The preprocessor of a keras-hub task, which runs in its `fit` and `predict` but not its `call`.

A model has one if it has `preprocess_samples` and its `preprocessor` is not None. As in Keras, a
task that is nested in another model has none, unless that model hands on those two attributes.

The preprocessor runs at the start of a forward pass, or earlier, on the host. Running it early
keeps a tokenizer out of XLA and JAX, and gives the targets that a language model's or a segmenter's
preprocessor makes. The inputs are then marked, so that it never runs twice.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, late, ops
from tfp_bdl._base import Inputs, Nest, Targets, silenced
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._graph import graphs
from tfp_bdl._keras import Substitution, keras_internals, refresh_normalization
from tfp_bdl._model.random_layers import derive_seed

# Preprocesses a batch and marks its inputs. It leaves a batch that is marked already as it is.
Preprocess: TypeAlias = Callable[[Rows], Rows]

_MARK = "tfp_bdl_preprocessed"
_BY_HAND = "Set `model.preprocessor = None`, and preprocess the data yourself."


def has_preprocessor(model: keras.Layer) -> bool:
    has_method = callable(getattr(model, "preprocess_samples", None))
    return has_method and getattr(model, "preprocessor", model) is not None


def preprocessor_layers(model: keras.Layer) -> list[keras.Layer]:
    """The preprocessor and the layers in it."""
    preprocessor = getattr(model, "preprocessor", None) if has_preprocessor(model) else None
    return keras_internals.all_layers(preprocessor) if isinstance(preprocessor, keras.Layer) else []


def build_preprocessor(model: keras.Layer) -> None:
    """keras-hub builds a preprocessor at its first call, and a shallow copy cannot build itself."""
    build_without_shapes(preprocessor_layers(model))


def build_without_shapes(layers: Sequence[keras.Layer]) -> None:
    """A layer that needs the shape of its input is left for its first call."""
    for layer in reversed(layers):
        if not layer.built:
            with contextlib.suppress(TypeError, ValueError, AttributeError), silenced():
                layer.build(None)


def mark_preprocessed(x: Nest) -> Nest:
    return {_MARK: x}


def unmark_preprocessed(x: Nest) -> Nest:
    return x[_MARK] if _is_marked(x) else x


def batch_for(model: keras.Layer, rows: Rows, *, training: bool) -> Rows:
    """What the model's `call` and its loss take, from a batch whose inputs are raw or marked."""
    if has_preprocessor(model) and not _is_marked(rows.x):
        return _preprocessed(model, rows, training=training)
    return rows._replace(x=unmark_preprocessed(rows.x))


def preprocessor_of(
    model: keras.Layer, values: Mapping[int, Any] | None = None, seeds: Iterator[int] | None = None
) -> Preprocess:
    """A function that runs the model's preprocessor on the host.

    It does not read the model again, since `fit` on JAX may have emptied the variables by then.
    `values` replace weights, by position in `model.weights`. With `seeds`, one for each batch, the
    preprocessor runs as in training, where its layers augment the data.
    """
    if not has_preprocessor(model):
        return lambda rows: rows
    build_preprocessor(model)
    layers, all_weights = preprocessor_layers(model), list(model.weights)
    given = {id(all_weights[i]): value for i, value in (values or {}).items()}
    weights, variables = (layers[0].weights, layers[0].variables) if layers else ([], [])
    state = [np.array(given[id(v)] if id(v) in given else v.numpy()) for v in weights]
    generators = [v for v in variables if all(v is not weight for weight in weights)]
    copy = keras_internals.shallow_copy(model)  # Once, where `apply` would copy for each batch.
    with Substitution(weights, state):
        refresh_normalization(copy)

    def preprocess(rows: Rows) -> Rows:
        if _is_marked(rows.x):
            return rows
        rng = np.random.default_rng(0 if seeds is None else next(seeds))
        seeded = [ops.cast(rng.integers(2**30, size=v.shape), v.dtype) for v in generators]
        with Substitution([*weights, *generators], [*state, *seeded]):
            found = streams.as_batch(*_preprocessed(copy, rows, training=seeds is not None))
        return found._replace(x=mark_preprocessed(found.x))

    return preprocess


def preprocessor_seeds(seed: int, first_step: int = 0) -> Iterator[int]:
    """For `preprocessor_of`. A run that resumes at a step augments as if it had never stopped."""
    return (derive_seed(seed, step) for step in itertools.count(first_step))


def preprocess_all(preprocessors: Sequence[Preprocess], rows: Rows) -> Rows:
    """One batch for several models. It stays raw if their preprocessors give different inputs."""
    first, *others = (preprocess(rows) for preprocess in preprocessors)
    if all(_are_equal(first, other) for other in others):
        return first
    keep_targets = all(_are_equal(rows[1:], each[1:]) for each in (first, *others))
    if keep_targets and not any(map(_is_text, arrays.leaves(rows.x))):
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
    return (rows._replace(x=unmark_preprocessed(rows.x)) for rows in found)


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


@keras.saving.register_keras_serializable("tfp_bdl")
class Preprocessing(keras.Layer):
    """Runs a preprocessor, and gives its results in the order of a network's inputs.

    Its config has their `shapes` and `dtypes`, because a tokenizer cannot run until Keras has
    loaded its vocabulary. If the preprocessor gives a dict, `keys` names the entries to take.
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

    @classmethod
    def before(cls, network: keras.Model, preprocessor: keras.Layer) -> Self:
        build_without_shapes(keras_internals.all_layers(preprocessor))
        taken = keras.tree.flatten(network.input)
        keys = sorted(network.input) if isinstance(network.input, dict) else None
        return cls(preprocessor, [list(t.shape) for t in taken], [t.dtype for t in taken], keys)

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


def inputs_of_layer(task: keras.Model, taken: Nest) -> Nest:
    """As `raw_inputs`, but it refuses a preprocessor that cannot become a `Preprocessing` layer."""
    inputs = raw_inputs(task, taken)
    if not preprocessor_layers(task) or inputs is None or _traced(task, inputs).y is not None:
        raise ValueError(
            "The model's preprocessor cannot become a layer of its copy: it makes targets, or "
            f"takes other inputs than a text or the model's own arrays. {_BY_HAND}"
        )
    return inputs


def raw_inputs(model: keras.Layer, taken: Nest) -> Nest:
    """New `keras.Input`s for the preprocessor of a model whose `call` takes `taken`.

    They are a text for each example, or else like `taken`, where images that are resized may have
    any size. The result is None if the preprocessor takes none of these.
    """

    def like(tensor: keras.KerasTensor, *, is_resized: bool) -> keras.KerasTensor:
        if not is_resized or len(tensor.shape) != 4:
            return keras.Input(tensor.shape[1:], dtype=tensor.dtype)
        is_first = keras.config.image_data_format() == "channels_first"
        shape = (tensor.shape[1], None, None) if is_first else (None, None, tensor.shape[3])
        return keras.Input(shape, dtype="float32")

    if _reads_text(preprocessor_layers(model)):
        if not late.ON_TENSORFLOW:
            raise NotImplementedError(
                "JAX cannot trace text, so a tokenizer cannot be a part of a model there. "
                f"{_BY_HAND} Or set KERAS_BACKEND=tensorflow."
            )
        return keras.Input((), dtype="string", name="text")
    if taken is None:
        return None
    for is_resized in (True, False):
        inputs = keras.tree.map_structure(functools.partial(like, is_resized=is_resized), taken)
        with contextlib.suppress(Exception), silenced():  # The user's code may need other inputs.
            pairs = zip(*map(keras.tree.flatten, (_traced(model, inputs).x, taken)), strict=True)
            if all(_fits(found.shape, wanted.shape) for found, wanted in pairs):
                return inputs
    return None


def _is_marked(x: Nest) -> bool:
    return isinstance(x, Mapping) and _MARK in x


def _preprocessed(model: keras.Layer, raw: Rows, *, training: bool) -> Rows:
    """`raw` holds arrays or tensors. Layers that augment the data act only in training."""
    is_traced = any(ops.is_tensor(x) and not ops.has_value(x) for x in arrays.leaves(raw.x))
    # A task's own `fit` runs it in a dataset's `map`, where it may rely on AutoGraph.
    run = compiling.with_autograph(_preprocess_samples) if is_traced else _preprocess_samples
    with keras_internals.in_mode(training=training):
        found = run(model, keras.tree.map_structure(_texts_as_list, raw.x), *raw[1:])
    return Rows(*keras.utils.unpack_x_y_sample_weight(found))


def _preprocess_samples(model: keras.Layer, x: Nest, y: Nest, sample_weight: Nest) -> Nest:
    return model.preprocess_samples(x, y, sample_weight)


def _texts_as_list(part: Any) -> Any:
    """A tokenizer takes a list with a text for each example, where pandas gives a column."""
    if part is None or not _is_text(part):
        return part
    part = part[:, 0] if tuple(part.shape[1:]) == (1,) else part
    if not isinstance(part, np.ndarray):
        return part
    decode = np.vectorize(lambda text: text.decode() if isinstance(text, bytes) else text, "O")
    return decode(part).tolist()


def _is_text(part: Any) -> bool:
    if isinstance(part, np.ndarray):
        return part.dtype.kind in "OSU"
    return ops.is_tensor(part) and ops.dtype_of(part) == "string"


def _are_equal(first: Nest, second: Nest) -> bool:
    ours, theirs = (keras.tree.flatten_with_path(tuple(each)) for each in (first, second))
    same_paths = [path for path, _ in ours] == [path for path, _ in theirs]
    return same_paths and arrays.digest(first) == arrays.digest(second)


def _traced(model: keras.Layer, inputs: Nest) -> Rows:
    """What the preprocessor gives, as values of a graph."""
    build_preprocessor(model)
    copy = keras_internals.shallow_copy(model)
    specs = keras.tree.map_structure(lambda each: compiling.spec(each.shape, each.dtype), inputs)

    def run(x: Nest) -> Rows:
        return _preprocessed(copy, Rows(x), training=False)

    return graphs.Program(run, [keras.tree.lists_to_tuples(specs)]).outputs


def _fits(shape: Sequence[int | None], wanted: Sequence[int | None]) -> bool:
    return all(size in (None, own) for own, size in zip(shape[1:], wanted[1:], strict=True))


def _reads_text(layers: Sequence[keras.Layer]) -> bool:
    kinds = keras.layers.TextVectorization | keras.layers.StringLookup
    return any(hasattr(layer, "tokenize") or isinstance(layer, kinds) for layer in layers)
