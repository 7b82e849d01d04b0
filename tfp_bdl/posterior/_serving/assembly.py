"""Making the served model of some draws."""

import contextlib

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._base.warning import silenced
from tfp_bdl._model import preprocessing, preprocessing_layer
from tfp_bdl._model.function import ModelFunction
from tfp_bdl._model.units.wrapper import network_of
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.posterior._lineup import Cohort, Lineup
from tfp_bdl.posterior._provenance import columns_of
from tfp_bdl.posterior._serving.labelled import Labelled
from tfp_bdl.posterior._serving.model import ServedPosterior
from tfp_bdl.posterior._serving.network import ServedDraws
from tfp_bdl.posterior._serving.size import refuse_beyond_memory


def assemble(
    lineup: Lineup, shares: np.ndarray, likelihood: Likelihoods, level: float
) -> keras.Model:
    declared = _common_inputs(lineup)
    for function in lineup.functions if declared is not None else ():
        _require_graph(function, _specs_of(declared))
    inputs = _guessed_inputs(lineup) if declared is None else declared
    cohorts = lineup.cohorts(None if inputs is None else _specs_of(inputs))
    refuse_beyond_memory(sum(cohort.bytes_held() for cohort in cohorts))
    order = [position for cohort in cohorts for position in cohort.positions]
    networks = [_network(lineup, cohort, number) for number, cohort in enumerate(cohorts)]
    columns, weights = columns_of(lineup.chains), shares[order].tolist()
    served = ServedPosterior(networks, weights, likelihood, level, columns, name="mixture")
    if declared is not None:
        served = (Labelled if columns else keras.Model)(inputs, served(inputs), name="posterior")
        served(inputs)  # Keras converts to ONNX only a model that has been called.
    elif inputs is not None:
        served(keras.tree.map_structure(_one_example, inputs))  # An export reads their shapes.
    return served


def _network(lineup: Lineup, cohort: Cohort, number: int) -> ServedDraws:
    draws = [lineup.draws[position] for position in cohort.positions]
    stack = cohort.stack(draws, list(map(cohort.own_values, draws)))
    network = ServedDraws(
        cohort.function, list(stack.own), len(draws), cohort.positions, name=f"draws_{number}"
    )
    network.hold(stack)
    return network


def _common_inputs(lineup: Lineup) -> Nest:
    """The served model orders and casts its inputs once, for all the merged models."""
    declared = [_raw_inputs(function.model) for function in lineup.functions]
    known = [keras.tree.flatten(each) for each in declared if each is not None]
    orders = {tuple(tensor.name for tensor in each) for each in known}
    dtypes = {tuple(tensor.dtype for tensor in each) for each in known}
    if len(dtypes) > 1 or len(set(map(frozenset, orders))) < len(orders):
        raise ValueError(
            "To be served as one, merged models must take inputs of the same types, in one order. "
            f"Received: {[[(tensor.name, tensor.dtype) for tensor in each] for each in known]}"
        )
    return declared[0]


def _require_graph(function: ModelFunction, specs: Nest) -> None:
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
    """Those that `model.predict` takes, if they are known."""
    declared = _declared_inputs(network_of(model))
    if not preprocessing.has_preprocessor(model):
        return declared
    return preprocessing_layer.raw_inputs(model, _built_on(model) if declared is None else declared)


def _declared_inputs(model: keras.Layer) -> Nest:
    """New ones like those of a Sequential or functional model; None for a subclassed one."""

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
    """As Keras guesses to export a subclassed model: floats, of the shapes that it was built on."""
    shapes = (network_of(model).get_build_config() or {}).get("input_shape")
    with contextlib.suppress(TypeError, ValueError):
        return keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor((None, *shape[1:]), model.input_dtype), shapes
        )
    return None


def _guessed_inputs(lineup: Lineup) -> Nest:
    if (inputs := _built_on(lineup.functions[0].model)) is None:
        return None
    with contextlib.suppress(Exception), silenced():  # The user's code may need other types.
        for function in lineup.functions:
            function.program_for(_specs_of(inputs), xla=False)
        return inputs
    return None


def _specs_of(inputs: Nest) -> Nest:
    specs = keras.tree.map_structure(lambda each: compiling.spec(each.shape, each.dtype), inputs)
    return keras.tree.lists_to_tuples(specs)


def _one_example(tensor: keras.KerasTensor) -> Tensor:
    return ops.beside().zeros([size or 1 for size in tensor.shape], tensor.dtype)
