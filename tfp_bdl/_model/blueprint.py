"""All that it takes to make a model again, but for its weights."""

import contextlib
import dataclasses
import json
import math
import types
from typing import Any, Self

import keras

from tfp_bdl._backend import compiling, keras_internals
from tfp_bdl._base.warning import silenced
from tfp_bdl._model import adapted, outline


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A model as it was at one moment.

    Attributes:
        variables: The `path`, `shape` and `dtype` of each of `model.weights`.
        config: Keras's, as JSON; None if there is none, and then `problem` says why.
        state: From `adapted.state_of`.
        custom_objects: The user's classes and functions that `config` may name.
        trainable: For each weight; Keras's config has it only for each layer.
        execution: The model's `run_eagerly` and `jit_compile`.
        outline: What tells it from other models, where `config` and `state` do not say it all.
    """

    variables: list[dict[str, Any]]
    config: Any = None
    state: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    problem: str | None = None
    custom_objects: dict[str, Any] = dataclasses.field(default_factory=dict)
    trainable: tuple[bool, ...] = ()
    execution: dict[str, bool] = dataclasses.field(default_factory=dict)
    outline: dict[str, Any] | None = None

    @classmethod
    def of(cls, model: keras.Layer) -> Self:
        variables = describe_variables(model)
        try:
            config, state = config_of(model), adapted.state_of(model)
        except Exception as error:  # A model that is never saved need not have a working config.
            problem = f"Keras cannot serialise it: {shortened(error)}"
            of_layers = outline.of(None, [], _inner(model), is_live=True)
            return cls(variables, problem=problem, outline=of_layers)
        trainable = tuple(bool(variable.trainable) for variable in model.weights)
        execution = {k: bool(getattr(model, k, False)) for k in ("run_eagerly", "jit_compile")}
        inner, custom = _inner(model), _custom_objects(model)
        says_more = inner or holds_code(config)
        fuller = outline.of(config, state, inner, is_live=True) if says_more else None
        return cls(variables, config, state, None, custom, trainable, execution, fuller)

    def identity(self) -> dict[str, Any]:
        """For `identity.change_between`."""
        shapes = [{"shape": variable["shape"]} for variable in self.variables]
        return (self.outline or outline.of(self.config, self.state)) | {"weights": shapes}

    @property
    def size(self) -> int:
        return sum(math.prod(variable["shape"]) for variable in self.variables)

    def build(self, *, safe_mode: bool) -> keras.Model:
        """A new model, with weights as initialised. `safe_mode` refuses code in the config."""
        model = from_config(self.config, self.custom_objects, safe_mode=safe_mode)
        with keras_internals.in_safe_mode(safe_mode):
            adapted.restore(model, self.state)
        if self.execution.get("jit_compile") is False:  # Left unset, it is True on a GPU.
            model.jit_compile = False
        if _layout(describe_variables(model)) != _layout(self.variables):
            raise ValueError(
                f"Its {len(model.weights)} weights are not the original's {len(self.variables)}. "
                "That happens where a layer is shared with a nested model, or where a subclassed "
                "model cannot build itself."
            )
        return model

    def portable(self) -> Self:
        """Itself, to be pickled."""
        if self.problem:
            raise TypeError(f"This model cannot be pickled. {self.problem}")
        return self

    def unpickle(self) -> keras.Model:
        model = self.build(safe_mode=False)  # A pickle can run code anyway.
        for variable, trainable in zip(model.weights, self.trainable, strict=True):
            variable.trainable = trainable
        for name, value in self.execution.items():
            if value:
                setattr(model, name, value)
        return model


def describe_variables(model: keras.Layer) -> list[dict[str, Any]]:
    """The same on both backends, though JAX holds a layer's noise state in 32 bits."""
    return [
        {
            "path": v.path,
            "shape": list(v.shape),
            "dtype": "int64" if v.name == "noise_state" and v.dtype == compiling.WORDS else v.dtype,
        }
        for v in model.weights
    ]


def config_of(value: Any) -> Any:
    """That of a model, a likelihood or a prior, as JSON."""
    with silenced(), keras_internals.sharing_objects():
        config = keras.saving.serialize_keras_object(value)
    return json.loads(json.dumps(_without_compilation(config)))


def outline_of(value: Any) -> Any:
    """That of a loss, a likelihood or a prior, or of a nest of them, for comparing runs."""
    if keras.tree.is_nested(value):
        pairs = keras.tree.flatten_with_path(value)
        return [[list(path), outline_of(each)] for path, each in pairs]
    return outline.cleaned(_config_or_class(value), is_live=True)


def holds_code(config: Any) -> bool:
    return '"__lambda__"' in json.dumps(config)


def from_config(config: Any, custom_objects: dict[str, Any] | None, *, safe_mode: bool) -> Any:
    # An empty scope would hide that of a `load_model` which is running.
    scope = custom_objects and keras.saving.custom_object_scope(custom_objects)
    with keras_internals.sharing_objects(), scope or contextlib.nullcontext():
        # Keras writes into the config that it reads.
        return keras.saving.deserialize_keras_object(
            json.loads(json.dumps(config)), safe_mode=safe_mode
        )


def shortened(error: Exception) -> str:
    """Keras's errors go on to print the whole config."""
    text = str(error).split("Full object config")[0].split("\n\nconfig=")[0]
    return " ".join(text.split())[:300]


def _inner(model: keras.Layer) -> list[Any]:
    """The configs of the layers that a user's own layers and models make for themselves."""
    found = []
    for owner in filter(adapted.is_the_users, keras_internals.all_layers(model)):
        inside = keras_internals.all_layers(owner)[1:]
        deeper = {id(each) for layer in inside for each in keras_internals.all_layers(layer)[1:]}
        found += [_config_or_class(layer) for layer in inside if id(layer) not in deeper]
    return found


def _config_or_class(value: Any) -> Any:
    try:
        return config_of(value)
    except Exception:  # It is the user's code.
        return {"class_name": type(value).__name__}


def _layout(variables: list[dict[str, Any]]) -> list[Any]:
    return [(variable["shape"], variable["dtype"]) for variable in variables]


def _custom_objects(model: keras.Layer) -> dict[str, Any]:
    """The layers' classes, and what they hold: activations, initializers, priors and the like."""
    layers, found = keras_internals.all_layers(model), {}
    for value in (*layers, *(held for layer in layers for held in vars(layer).values())):
        is_function = isinstance(value, types.FunctionType)
        if not is_function and not hasattr(type(value), "get_config"):
            continue
        named = value if is_function else type(value)
        is_library = (named.__module__ or "").partition(".")[0] in ("keras", "tfp_bdl")
        # A pickle cannot name what is local, but Keras finds it if it is registered.
        is_local = "<" in named.__qualname__
        is_registered = keras.saving.get_registered_name(named) != named.__name__
        is_named = named.__name__ not in ("<lambda>", "build")  # Keras wraps each layer's `build`.
        if is_named and not is_library and not (is_local and is_registered):
            found[keras.saving.get_registered_name(named)] = named
    return found


def _without_compilation(config: Any) -> Any:
    """Predicting needs no optimizer, and rebuilding one would allocate its slots."""
    if isinstance(config, dict):
        return {k: _without_compilation(v) for k, v in config.items() if k != "compile_config"}
    if isinstance(config, list | tuple):
        return [_without_compilation(item) for item in config]
    return config
