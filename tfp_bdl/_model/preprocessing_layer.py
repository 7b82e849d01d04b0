"""A task's preprocessor as the first step of a Keras model, which then takes the raw inputs."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import keras

from tfp_bdl._backend import compiling, graphs, keras_internals, late, ops
from tfp_bdl._base.types import Nest
from tfp_bdl._base.warning import silenced
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import preprocessing
from tfp_bdl._model.copying import copy_model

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


def prepended(task: keras.Model, network: keras.Model) -> keras.Model:
    """`network` is a copy of a task's graph. It is put behind a copy of any preprocessor."""
    if not preprocessing.has_preprocessor(task):
        return network
    inputs = raw_inputs(task, network.input)
    if not preprocessing.layers_of(task) or inputs is None or _traced(task, inputs).y is not None:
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

    if _reads_text(preprocessing.layers_of(model)):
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
    preprocessing.build(preprocessing.layers_of(model))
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
