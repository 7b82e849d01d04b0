"""`laplace`: a posterior around weights that are trained already."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import keras
import numpy as np

from tfp_bdl import likelihoods, priors
from tfp_bdl._backend import compiling, ops, path_of, positions_of
from tfp_bdl._base import Inputs, Nest, Progress, Targets, Verbose, check_verbose, checks
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._graph import graphs, programs
from tfp_bdl._inference.data import held_out_data
from tfp_bdl._inference.laplace_gaussian import (
    UNKNOWN,
    Batches,
    Evidence,
    Gaussian,
    NoiseScales,
)
from tfp_bdl._inference.laplace_plan import KINDS, CurvaturePlan
from tfp_bdl._inference.laplace_sweeps import (
    ByBackpropagation,
    Fisher,
    OfOutputLayers,
    Reservoir,
    Sweep,
)
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import (
    ModelFunction,
    check_likelihood,
    cudnn_layers,
    find_random_layers,
    for_last_activations,
    head_names,
    is_squared_error,
    likelihood_of,
    per_head,
    preprocessor_of,
)
from tfp_bdl._posterior import Posterior, gaussian_draws
from tfp_bdl._store import Chain, Draw, Record, Values
from tfp_bdl.likelihoods import Likelihoods, takes_draws

_Entry: TypeAlias = keras.Layer | keras.Variable | str
WeightChoice: TypeAlias = _Entry | Collection[_Entry]

_FAULTS: tuple[type[Exception], ...] = (
    *compiling.BAD_DATA_ERRORS,
    ValueError,
    TypeError,
    FloatingPointError,
)


def laplace(
    model: keras.Model,
    x: Inputs,
    y: Targets = None,
    *,
    sample_weight: Nest = None,
    validation_data: tuple[Inputs, Targets] | Inputs | None = None,
    layers: WeightChoice = "last",
    curvature: str = "auto",
    prior: priors.PriorSpec | Literal["auto"] = "auto",
    likelihood: Likelihoods = None,
    num_draws: int = 100,
    batch_size: int = 128,
    seed: int | None = None,
    verbose: Verbose = "auto",
) -> Posterior:
    """A Gaussian posterior around a model's trained weights, from a pass over its data.

    Its precision is the Gauss-Newton curvature plus the prior's. The draws are of the network
    linearised in the chosen weights, up to a last softmax, sigmoid, exponential or softplus. The
    model is not changed.

    That Gaussian is too wide for a classifier that separates its training data. So by default it is
    narrowed until the draws' NLL is within 0.01 of the network's, by a leave-one-out estimate on
    the training rows. The directions that the data does not determine are narrowed last.

    Daxberger et al. 2021, [Laplace Redux: Effortless Bayesian Deep
    Learning](https://arxiv.org/abs/2106.14806); Immer, Korzepa & Bauer 2021, [Improving Predictions
    of Bayesian Neural Nets via Local Linearization](https://arxiv.org/abs/2008.08400).

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(400, 1))
    >>> y = rng.normal(2 * x, 0.5)
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(keras.optimizers.SGD(0.3), "mse")
    >>> history = model.fit(x, y, batch_size=400, epochs=10, verbose=0)
    >>> posterior = bdl.laplace(model, x, y)
    >>> round(posterior.likelihood.scale, 1), posterior.settings["curvature"]
    (0.5, 'full')
    >>> near, far = posterior.predict([[0.0], [100.0]]).epistemic()[:, 0]
    >>> bool(near < 0.01 < 1 < far)
    True

    Args:
        model: A trained Keras model.
        x: All the training inputs, or a dataset of `(x, y)` or `(x, y, sample_weight)`. The data is
            read twice if the noise of several outputs must be estimated; a generator is then held
            in memory.
        y: Their targets; None with a dataset.
        sample_weight: Multiplies the log-likelihood of each example, or of each target; for several
            heads, one array or one for each. A target of weight 0 is never read, so it may be NaN.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a finite dataset, on which the spread
            is then chosen, for any likelihood and prior. It may be widened as well as narrowed.
        layers: The weights that are uncertain. `"last"` is the last layer with a kernel on each
            branch into a head, even a frozen one, and `"all"` is every trainable weight. You can
            also give a list of layers, nested models, their names, or variables.
        curvature: `"full"`; `"kronecker"`, which factors each dense or convolutional layer and is
            diagonal elsewhere; or `"diagonal"`. `"auto"` takes the first for up to 2,048 weights,
            and then the second while its factors are at most 8,192 wide and fit in memory.
        prior: A `priors.Normal`, a dict of them, or `priors.around`. With `"auto"` it is centred
            on zero, with the scale that maximises the marginal likelihood. The model's
            regularizers do not count. A prior that you give gets the plain Gaussian, which is not
            narrowed, unless there is `validation_data`.
        likelihood: One, or a list or dict with one per head. By default it is read from the
            compiled loss. For a mean squared error it is a normal, with a noise for each
            output along the head's last axis. A classifier's takes probabilities if the model ends
            in Keras's softmax or sigmoid.
        num_draws: How many functions to draw.
        batch_size: Examples per pass of the model. A dataset keeps its own batches.
        seed: Sets the draws. More draws from one seed extend the fewer.
        verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.

    Returns:
        A posterior of independent draws. Its `settings` have the `curvature`, the chosen `weights`,
            the `prior`, its `prior_scale` if that was chosen, the `spread`, which is 1 for the
            plain Gaussian, and the `log_evidence`, which is its log marginal likelihood.

    Raises:
        MemoryError: At once, if the curvature would take over half of the machine's memory, or
            of an accelerator's free memory.
        ValueError: If the model has variational layers, its loss gives no likelihood, or that is
            censored or has a `log_prob` of its own; if a chosen weight has a constraint; or if the
            prior or the noise is to be chosen, and the data does not determine it.
    """
    if not isinstance(model, keras.Layer) or not model.built or find_random_layers(model):
        raise ValueError(checks.message("model", "built, and without variational layers", model))
    curvature = checks.one_of("curvature", curvature, ("auto", *KINDS))
    num_draws, seed = checks.integer("num_draws", num_draws), checks.seed(seed)
    likelihood = _likelihood_for(model, likelihood)
    _require_draws(likelihood)
    columns = arrays.columns_of(x=x, y=y)
    held_out = held_out_data(validation_data, columns)
    read = _reader(model, Rows(x, y, sample_weight), batch_size, {})
    read_held_out = held_out and _reader(model, held_out, batch_size, columns)
    (few, batches), function = _peek(read()), ModelFunction(model, use_cudnn=False)
    check_verbose(verbose)
    likelihood = for_last_activations(likelihood, function, few.x)
    values = {i: np.asarray(variable.numpy()) for i, variable in enumerate(model.weights)}
    trained = Posterior([Draw(Chain(function, values), Record(), {})], likelihood)
    trained.evaluate(iter([few]), verbose=0)  # Checks the data against the model.
    if read_held_out:
        _check_held_out(trained, read_held_out)
    program = function.program_for(arrays.as_tensors(few.x), xla=False)
    names = head_names(model, function.structure)
    of_heads = per_head(likelihood, names)
    scored = [head for head, each in enumerate(of_heads) if each is not None]
    positions = _chosen_positions(model, layers, program, scored)
    normals = _normal_priors(prior, function, positions)
    plan = CurvaturePlan.of(model, function, program, positions, of_heads, curvature)

    weights = [ops.on_device(value) for value in values.values()]
    noise = NoiseScales(likelihood, names, function, program.outputs)
    count, passes = arrays.count_batches(x, batch_size), 2 if noise.needs_a_pass else 1
    progress = Progress(verbose, count and count * passes, unit="batch")
    again = None if isinstance(x, Iterator) else read
    batches = noise.measure(weights, batches, again, progress)
    # In float32 the log-likelihood would be too coarse to choose the noise by.
    fisher = Fisher(per_head(noise.as_likelihood(dtype="float64"), names), names)
    if plan.heads is None:
        sweep: Sweep = ByBackpropagation(plan, fisher, weights, seed)
    else:
        sweep = OfOutputLayers(plan, fisher, weights)
    classifiers = [head for head, task in plan.tasks.items() if task != "regression"]
    judges = scored if held_out else classifiers if isinstance(prior, str) else []
    reservoir = Reservoir(names, [] if held_out else judges)
    num_data = _run(sweep, reservoir, batches, trained, progress)

    blocks = sweep.blocks(lambda some: _of_priors("scale", normals, values, some))
    centred = _concatenated(values, positions) - _of_priors("loc", normals, values, positions)
    distance = np.sum(np.square(centred / _of_priors("scale", normals, values, positions)))
    eigenvalues = np.concatenate([block.eigenvalues.ravel() for block in blocks])
    log_likelihood, num_targets = sweep.fit
    squared_error = noise.squared_error(log_likelihood, num_targets)
    evidence = Evidence(eigenvalues, distance, log_likelihood, num_targets, squared_error)
    of_prior, of_noise = evidence.maximum(
        frees_prior=isinstance(prior, str), frees_noise=noise.scale_all_heads
    )
    likelihood = noise.as_likelihood(of_noise**-0.5)
    settings: dict[str, Any] = {
        "method": "laplace",
        "curvature": plan.kind,
        "exact_curvature": sweep.is_exact,
        "weights": [path_of(function.variables[i]) for i in positions],
        "log_evidence": evidence.log(of_prior, of_noise),
        "num_data": num_data,
    }
    if isinstance(prior, str):
        prior, settings["prior_scale"] = priors.Normal(of_prior**-0.5), of_prior**-0.5
    settings["prior"] = priors.describe(prior)
    if columns:
        settings["columns"] = columns
    if plan.heads is None:
        function = ModelFunction(model, linearized=positions)
    elif cudnn_layers(model):  # Predicting takes no derivative, so it may use cuDNN.
        function = ModelFunction(model)
    gaussian = Gaussian(
        Chain(function, values),
        blocks,
        of_prior,
        of_noise,
        [each if head in judges else None for head, each in enumerate(per_head(likelihood, names))],
        _read_by(judges, program),
    )
    if read_held_out:
        spread = gaussian.validated_spread(read_held_out)
    else:
        kept = reservoir.batches()
        spread = gaussian.harmless_spread(trained, kept) if kept else 1.0
    chain = Chain(function, values, settings=settings | {"spread": spread})
    return Posterior(gaussian_draws(chain, gaussian.at(spread), num_draws, seed), likelihood)


def _reader(
    model: keras.Model, data: Rows, batch_size: int, columns: arrays.Columns
) -> Callable[[], Batches]:
    """A function that starts a pass over the data, after any keras-hub preprocessor."""
    preprocess = preprocessor_of(model)
    return lambda: map(preprocess, streams.weighted(*data, batch_size, columns))


def _peek(batches: Batches) -> tuple[Rows, Batches]:
    """Two examples with something to score, and all the batches."""
    ahead, batches = itertools.tee(batches)
    for batch in ahead:
        if (counts := arrays.example_weights(batch.sample_weight)) is None:
            return streams.first_examples(batch, 2), batches
        if counts.any():
            is_whole = streams.is_joined(batch)
            return batch if is_whole else arrays.take(batch, np.argsort(counts)[-2:]), batches
    raise ValueError("`sample_weight` must be above 0 somewhere. Received: only zeros")


def _check_held_out(trained: Posterior, read: Callable[[], Batches]) -> None:
    """A fault in the validation data must not show only after the long pass."""
    try:
        trained.evaluate(read(), verbose=0)
    except ValueError as error:
        raise ValueError(f"In `validation_data`: {error}") from None


@compiling.full_precision("`laplace`")
def _run(
    sweep: Sweep,
    reservoir: Reservoir,
    batches: Batches,
    trained: Posterior,
    progress: Progress,
) -> int:
    """Gives the sweep and the reservoir all the batches, and returns the number of examples."""
    count = 0
    for batch in batches:
        try:
            sweep.add(batch)
            if not math.isfinite(sweep.fit[0]):
                raise FloatingPointError(
                    "The log-likelihood is not finite. Check the model on `x`."
                )
        except _FAULTS:
            trained.evaluate(iter([batch]), verbose=0)  # Raises a clear error for bad data.
            raise
        reservoir.add(batch)
        count += streams.count_examples(batch)
        progress.advance()
    progress.finish()
    return count


def _of_priors(
    name: str, normals: dict[int, Any], values: Values, positions: Sequence[int]
) -> np.ndarray:
    each = {i: np.broadcast_to(getattr(normals[i], name), values[i].shape) for i in positions}
    return _concatenated(each, positions)


def _concatenated(values: Values, positions: Sequence[int]) -> np.ndarray:
    return np.concatenate([np.ravel(values[i]) for i in positions], dtype=np.float64)


def _chosen_positions(
    model: keras.Model, layers: WeightChoice, program: graphs.Program, heads: Sequence[int]
) -> list[int]:
    """The positions in `model.weights` that `layers` chooses. `heads` are the scored heads."""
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


def _likelihood_for(model: keras.Model, given: Likelihoods) -> Likelihoods:
    """The given likelihood, or else that of the loss: `UNKNOWN` for a mean squared error."""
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
            "The loss must have no `ignore_class`, which a likelihood would score. Give those "
            "targets a `sample_weight` of 0, and give the `likelihood`."
        )
    # Other loss weights only steered the training: each head's targets are evidence once.
    if 0 in keras.tree.flatten(weights := keras_internals.loss_weights(model)):
        raise ValueError(
            "A head with a loss weight of 0 was not trained. Give the `likelihood`, with None for "
            f"that head. Received: loss_weights={weights!r}"
        )
    return keras.tree.map_structure(_of_loss, model.loss)


def _require_draws(likelihood: Likelihoods) -> None:
    """The distribution's Fisher matrix is right only for targets that are drawn from it."""
    if not all(each is None or takes_draws(each) for each in keras.tree.flatten(likelihood)):
        rule = "neither censored nor one with a `log_prob` of its own; `sample` takes those"
        raise ValueError(checks.message("likelihood", rule, likelihood))


def _normal_priors(prior: Any, function: ModelFunction, positions: list[int]) -> dict[int, Any]:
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
    return UNKNOWN if is_squared_error(loss) else likelihood_of(loss)


def _last_layers(
    model: keras.Model, program: graphs.Program, heads: Sequence[int]
) -> set[keras.Layer]:
    """The last layer with a matrix on each branch into a head; so not a normalisation."""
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


def _read_by(heads: Sequence[int], program: graphs.Program) -> set[int]:
    """The positions of the weights on which these heads depend."""
    found, _ = program.upstream([program.outputs.values[h].op for h in heads], lambda _: False)
    read = set(found)
    return {i for i, weight in enumerate(program.inputs[0]) if weight.op in read}


def _learned(layer: keras.Layer, *, is_own: bool = False) -> list[keras.Variable]:
    """A layer's trainable weights; for a frozen layer, those that were once trainable."""
    found = layer.trainable_weights or keras_internals.created_trainable(layer)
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
