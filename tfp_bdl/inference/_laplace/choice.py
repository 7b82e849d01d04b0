"""Reading `laplace`'s arguments: which weights, which likelihood and which prior."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import keras

from tfp_bdl import likelihoods, priors
from tfp_bdl._backend import graphs, keras_internals, programs
from tfp_bdl._backend.variables import positions_of
from tfp_bdl._base import checks
from tfp_bdl._data import arrays
from tfp_bdl._model import compiled_loss
from tfp_bdl._model.function import ModelFunction
from tfp_bdl._model.heads import check_likelihood
from tfp_bdl.inference._laplace import noise
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.likelihoods._scoring import takes_draws

_Entry: TypeAlias = keras.Layer | keras.Variable | str
WeightChoice: TypeAlias = _Entry | Collection[_Entry]


def weights_of(
    model: keras.Model, layers: WeightChoice, program: graphs.Program, heads: Sequence[int]
) -> list[int]:
    """Their positions in `model.weights`. `heads` are the scored ones."""
    if isinstance(layers, str) and layers == "all":
        chosen = model.trainable_weights
    elif isinstance(layers, str) and layers == "last":
        found = _last_layers(model, program, heads)
        chosen = [variable for layer in found for variable in _learned(layer, is_own=True)]
    else:
        entries = layers if isinstance(layers, list | tuple | set) else [layers]
        chosen = [variable for entry in entries for variable in _named(model, entry)]
    if not chosen:
        raise ValueError(checks.message("layers", "a choice of some trainable weights", layers))
    if unfit := [v.path for v in chosen if v.dtype not in ("float32", "float64")]:
        raise ValueError(f"The chosen weights must be float32 or float64. Received: {unfit}")
    priors.require_unconstrained(chosen)
    return sorted(set(positions_of(chosen, model.weights)))


def likelihood_of(model: keras.Model, given: Likelihoods) -> Likelihoods:
    """That of a mean squared error is `noise.UNKNOWN`."""
    if any(each is not None for each in keras.tree.flatten(check_likelihood(given))):
        return given
    losses = [each for each in keras.tree.flatten(getattr(model, "loss", None)) if each is not None]
    if not losses or None in map(_of_loss, losses):
        raise ValueError(
            "`likelihood` must be given, unless each compiled loss is a likelihood, a "
            f"cross-entropy or a mean squared error. Received: a model with {losses=}"
        )
    if any(getattr(loss, "ignore_class", None) is not None for loss in losses):
        raise ValueError(
            "The loss must have no `ignore_class`, which a likelihood would score. Leave those "
            "examples out, or mask those steps, and give the `likelihood`."
        )
    # Other loss weights only steered the training: each head's targets are evidence once.
    if 0 in keras.tree.flatten(weights := keras_internals.loss_weights(model)):
        raise ValueError(
            "A head with a loss weight of 0 was not trained. Give the `likelihood`, with None for "
            f"that head. Received: loss_weights={weights!r}"
        )
    return keras.tree.map_structure(_of_loss, model.loss)


def require_draws(likelihood: Likelihoods) -> None:
    """The Fisher matrix of `distribution` is not that of other targets."""
    if not all(each is None or takes_draws(each) for each in keras.tree.flatten(likelihood)):
        rule = "neither censored nor one with a `log_prob` of its own; `sample` takes those"
        raise ValueError(checks.message("likelihood", rule, likelihood))


def normals_of(prior: Any, function: ModelFunction, positions: list[int]) -> dict[int, Any]:
    """Each weight's prior, by position. For `"auto"` it is a standard normal, to be scaled."""
    if isinstance(prior, str):
        checks.one_of("prior", prior, ["auto"])
        return dict.fromkeys(positions, priors.Normal())
    found = priors.resolve(priors.check_spec(prior), [function.variables[i] for i in positions])
    if any(type(each) is not priors.Normal for each in found):
        rule = '"auto", or `priors.Normal` for every chosen weight'
        raise ValueError(checks.message("prior", rule, prior))
    return dict(zip(positions, found, strict=True))


def _of_loss(loss: Any) -> likelihoods.Likelihood | None:
    is_squared = compiled_loss.is_squared_error(loss)
    return noise.UNKNOWN if is_squared else compiled_loss.likelihood_of(loss)


def _last_layers(
    model: keras.Model, program: graphs.Program, heads: Sequence[int]
) -> set[keras.Layer]:
    """On each branch into a head, the last with a matrix: so not a normalisation or a scale."""
    weights, x, _ = program.inputs
    of_inputs = program.downstream(
        (each.op for each in arrays.leaves(x)), through=programs.reads_values
    )
    placeholders = dict(zip(map(id, model.weights), weights, strict=True))
    owners = {
        placeholders[id(variable)].op: layer
        for layer in keras_internals.all_layers(model)
        for variable in _learned(layer, is_own=True)
        if len(variable.shape) > 1
    }
    found, pending = set(), {program.outputs.values[head].op for head in heads}
    for operation in reversed(program.operations):
        if operation in pending and operation in of_inputs:
            constants = [each.op for each in operation.inputs if each.op not in of_inputs]
            read, _ = program.upstream(constants, lambda t: not programs.reads_values(t.op))
            found |= (applied := {owners[each] for each in read if each in owners})
            pending |= set() if applied else {each.op for each in operation.inputs}
    return found


def _learned(layer: keras.Layer, *, is_own: bool = False) -> list[keras.Variable]:
    """Its trainable weights; of a frozen layer, those that training once set."""
    found = layer.trainable_weights or keras_internals.made_trainable(layer)
    own = set(map(id, keras_internals.own_weights(layer)))
    return [variable for variable in found if not is_own or id(variable) in own]


def _named(model: keras.Model, entry: Any) -> list[keras.Variable]:
    if any(entry is variable for variable in model.weights):
        return [entry]
    name = entry if isinstance(entry, str) else None
    found = [one for one in keras_internals.all_layers(model) if one is entry or one.name == name]
    if not (weights := [variable for layer in found for variable in _learned(layer)]):
        raise ValueError(
            '`layers` must be "last", "all", or a list of the model\'s layers with weights, of '
            f"their names, or of its variables. Received: {entry!r}"
        )
    return weights
