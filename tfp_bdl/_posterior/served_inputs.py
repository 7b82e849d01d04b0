"""The inputs of a served model: those that the posterior's models declare, or were built on."""

import contextlib

import keras

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base import Nest, Tensor, silenced
from tfp_bdl._data import ENCODED
from tfp_bdl._model import ModelFunction, has_preprocessor, raw_inputs
from tfp_bdl._store import Draws
from tfp_bdl._tables import schema_of
from tfp_bdl._units import network_of


def common_inputs(draws: Draws) -> Nest:
    """The served model orders and casts its inputs once, for all the merged models."""
    declared = [_raw_inputs(function.model) for function in draws.functions]
    known = [keras.tree.flatten(each) for each in declared if each is not None]
    orders = {tuple(tensor.name for tensor in each) for each in known}
    dtypes = {tuple(tensor.dtype for tensor in each) for each in known}
    if len(dtypes) > 1 or len(set(map(frozenset, orders))) < len(orders):
        raise ValueError(
            "To be served as one, merged models must take inputs of the same types, in one order. "
            f"Received: {[[(tensor.name, tensor.dtype) for tensor in each] for each in known]}"
        )
    return declared[0]


def require_graph(function: ModelFunction, specs: Nest) -> None:
    try:
        program = function.program_for(specs, xla=False)
    except Exception as error:
        error.add_note("To be served, a model must be traceable, and not run only eagerly.")
        raise
    if any(getattr(head.shape, "rank", 0) is None for head in program.outputs.values):
        raise ValueError(
            "To be served, the model's outputs must have a known number of axes. Give `squeeze` "
            "its `axis`, or end with `ops.ensure_shape`."
        )


def _raw_inputs(model: keras.Layer) -> Nest:
    """The inputs that `model.predict` takes, if they are known."""
    if schema := schema_of(model):
        return {ENCODED: keras.Input((schema.width,), dtype=keras.config.floatx(), name=ENCODED)}
    declared = _declared_inputs(network_of(model))
    if not has_preprocessor(model):
        return declared
    return raw_inputs(model, _built_on(model) if declared is None else declared)


def _declared_inputs(model: keras.Layer) -> Nest:
    """New inputs like those of a Sequential or functional model; None for a subclassed one."""

    def like(tensor: keras.KerasTensor) -> keras.KerasTensor:
        is_optional = any(e.output is tensor for e in model.layers if getattr(e, "optional", False))
        return keras.Input(
            tensor.shape[1:], dtype=tensor.dtype, name=tensor.name, optional=is_optional
        )

    if isinstance(model, keras.Function):
        return keras.tree.map_structure(like, model.input)
    inputs = getattr(model, "inputs", None) if isinstance(model, keras.Sequential) else None
    return like(inputs[0]) if inputs and len(inputs) == 1 else None


def _built_on(model: keras.Layer) -> Nest:
    """Float inputs of the shapes that a subclassed model was built on, as an export assumes."""
    shapes = (network_of(model).get_build_config() or {}).get("input_shape")
    with contextlib.suppress(TypeError, ValueError):
        return keras.tree.map_shape_structure(
            lambda shape: keras.Input(shape[1:], dtype=model.input_dtype), shapes
        )
    return None


def guessed_inputs(draws: Draws) -> Nest:
    if (inputs := _built_on(draws.functions[0].model)) is None:
        return None
    with contextlib.suppress(Exception), silenced():  # The user's code may need other types.
        for function in draws.functions:
            function.program_for(specs_of(inputs), xla=False)
        return inputs
    return None


def specs_of(inputs: Nest) -> Nest:
    specs = keras.tree.map_structure(lambda each: compiling.spec(each.shape, each.dtype), inputs)
    return keras.tree.lists_to_tuples(specs)


def one_example(tensor: keras.KerasTensor) -> Tensor:
    return ops.namespace().zeros([size or 1 for size in tensor.shape], tensor.dtype)
