"""From a model and data to a posterior, in one call."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, Literal

import keras

from tfp_bdl import priors
from tfp_bdl._backend.variables import path_of
from tfp_bdl._backend.workers import Workers
from tfp_bdl._base import checks, seeding
from tfp_bdl._base.progress import Progress, check_verbose
from tfp_bdl._base.types import Inputs, PathLike, Targets, Verbose
from tfp_bdl._base.warning import warn
from tfp_bdl._data import ordering
from tfp_bdl._model import units
from tfp_bdl._storage import files
from tfp_bdl.callbacks import SampleCollector
from tfp_bdl.inference import _compiled, _data, _models, _outcome, _recipe
from tfp_bdl.inference._chain import RunningChain, chain_of
from tfp_bdl.inference._directory import Directory, StoredChain
from tfp_bdl.inference._fitted import ThroughFit
from tfp_bdl.inference._models import Member, ModelSource
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.posterior import Posterior

_TEMPERATURES_TO_TRY = (1.0, 0.3, 0.1)

Engine = _compiled.SideBySide | ThroughFit


def sample(
    model: ModelSource,
    x: Inputs,
    y: Targets = None,
    *,
    likelihood: Likelihoods = None,
    prior: priors.PriorSpec | Literal["auto"] = "auto",
    chains: int = 4,
    epochs: int | None = None,
    batch_size: int | None = None,
    temperature: float | Literal["auto"] = "auto",
    num_data: int | None = None,
    validation_data: tuple[Inputs, Targets] | Inputs | None = None,
    directory: PathLike | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    seed: int | None = None,
    verbose: Verbose = "auto",
) -> Posterior:
    """Samples a model's posterior with independent chains of `optimizers.AutoSGHMC`.

    What is left out is chosen from the data, and `Posterior.settings` says what that was.
    Standardise the features and real targets first. A chain that diverges is left out, with a
    warning. After Ctrl-C it returns the chains that have finished, if any has.

    >>> import keras, numpy as np, tfp_bdl as bdl
    >>> x, noise = np.random.default_rng(7).normal(size=(2, 100, 1))
    >>> def make_model():
    ...     return keras.Sequential([keras.layers.Dense(1, use_bias=False)])
    >>> likelihood = bdl.likelihoods.Normal(1.0)
    >>> posterior = bdl.sample(make_model, x, 2 * x + noise, likelihood=likelihood, verbose=0)
    >>> slope = posterior.predict([[1.0]], verbose=0)
    >>> print(f"{slope.mean().item():.1f} +- {slope.epistemic().item() ** 0.5:.1f}")
    2.0 +- 0.1

    Args:
        model: A function that makes a Keras model, called once for each chain. Or a built model,
            which is left as it is; every chain starts from its weights, so they differ less.
        x: The inputs, in any form that `Posterior` takes. A dataset gives shuffled `(x, y)`.
        y: Their targets; None with a dataset.
        likelihood: One, or a list or dict with one per head. By default the compiled loss.
        prior: A `priors.Prior` for every variable, a dict from regular expressions on their paths
            to priors, or None to leave it to the model's regularizers. `"auto"` refuses those.
        chains: How many to run. More chains help more than longer ones.
        epochs: The length of each chain.
        batch_size: Examples per step. A dataset keeps its own batches.
        temperature: 1 samples the Bayesian posterior, and less a colder one. `"auto"` is 1, but for
            a classifier that is large for its data.
        num_data: The number of training examples, for a dataset that does not say how long it is.
        validation_data: `(x, y)` or a finite dataset. A classifier's `"auto"` temperature is then
            chosen on it, at the cost of three more chains. Callbacks see its loss.
        directory: Where to keep the draws, instead of in memory, with a backup of each chain. The
            same call then resumes after a kill, and `Posterior.load` opens it.
        callbacks: For each chain's `fit`, in turn. On small data that is many times slower.
        seed: Sets the initial weights, the batches and the noise. None draws one, under
            `keras.utils.set_random_seed`.
        verbose: 0 prints nothing. Otherwise it says what it chose, shows its progress, and says
            whether the chains agree.

    Returns:
        The draws of all the chains, with equal shares: at most 100 of each, and 1 GiB in all.

    Raises:
        ValueError: Before any step, if the data is empty or not finite, the model is unbuilt or
            does not suit it, there is no likelihood, or `epochs` is too few to sample.
        FileExistsError: If `directory` belongs to another run.
        FloatingPointError: If every chain diverges.
    """
    chains, verbose = checks.integer("chains", chains), check_verbose(verbose)
    asked: dict[str, Any] = {
        "epochs": checks.optional_integer("epochs", epochs),
        "batch_size": checks.optional_integer("batch_size", batch_size),
        "temperature": None if _is_auto(temperature) else _checked_temperature(temperature),
    }
    callbacks = _checked_callbacks(callbacks)
    data, held_out = _data.read(x, y, num_data), _data.held_out(validation_data)
    with contextlib.ExitStack() as stack:
        stack.enter_context(ordering.unmoved(x))
        workers = Workers(model if isinstance(model, keras.Model) else None)
        place = _open(directory, workers, stack)
        earlier = place.chosen if place else {}
        seed = workers.on_chief(lambda: checks.seed(earlier.get("seed") if seed is None else seed))
        seeds = [seeding.derive(seed, index) for index in range(chains)]
        models = [_models.make(model, data.some[0], each) for each in seeds]
        likelihood = _models.likelihood_of(models[0], likelihood)
        priors_of = _priors_from(prior, likelihood)
        recipe = _recipe.choose(models, data, likelihood, **asked)
        first = _models.as_member(models[0], priors_of, seeds[0])
        first_loss = _models.score_start(first, likelihood, *data.to_check())
        if held_out is not None:
            _models.score_start(first, likelihood, *held_out)
        members = _models.with_others(
            first, models[1:], seeds[1:], priors_of, likelihood, data.some
        )
        for problem in units.problems(first.model, likelihood, *data.some):
            warn(" ".join(problem))

        call = _describe_call(members, recipe, likelihood, data, seed)
        is_tuned = asked["temperature"] is None and held_out and _recipe.classifies(likelihood)
        if place:
            place.check_is_ours(call := call | {"is_tuned": bool(is_tuned)})
        is_users = isinstance(model, keras.Model)
        engine = _engine(members, data, likelihood, callbacks, validation_data, copies=is_users)
        if is_tuned:
            pilots = _engine(members, data, likelihood, [], None, copies=is_users)
            chosen = earlier.get("temperature") or _best_temperature(
                pilots, first, recipe, likelihood, held_out, verbose
            )
            recipe = recipe.at(chosen)

        running = _start(members, recipe, likelihood, seed, place, call)
        if verbose:
            print(_outcome.plan(running[0].chain.settings, chains, len(recipe.draw_steps)))
        try:
            _run(engine, running, verbose)
        except KeyboardInterrupt:
            if not any(chain.is_finished for chain in running):
                raise
        _outcome.give_up_strays(running, first_loss)
    posterior = _posterior_of(_outcome.sound(running), likelihood)
    if verbose:
        print(_outcome.agreement(posterior, data.some[0]))
    return posterior


def _start(
    members: list[Member],
    recipe: _recipe.Recipe,
    likelihood: Likelihoods,
    seed: int,
    place: Directory | None,
    call: dict[str, Any],
) -> list[RunningChain]:
    chains = [chain_of(member, _settings(member, recipe, seed)) for member in members]
    if place is None:
        return list(map(RunningChain, members, [recipe] * len(members), chains))
    note = {"call": call, "chosen": {"seed": seed, "temperature": recipe.temperature}}
    folders = place.folders(chains, likelihood, note)
    return list(map(StoredChain, members, [recipe] * len(members), folders))


def _run(engine: Engine, chains: list[RunningChain], verbose: Verbose) -> None:
    length = chains[0].recipe.steps
    progress = Progress(verbose, length * len(chains), unit="step")

    def report() -> None:
        progress.move_to(sum(length if chain.has_ended else chain.step for chain in chains))

    try:
        engine.run([chain for chain in chains if not chain.has_ended], report)
    finally:
        progress.finish()


def _best_temperature(
    engine: Engine,
    member: Member,
    recipe: _recipe.Recipe,
    likelihood: Likelihoods,
    held_out: Any,
    verbose: Verbose,
) -> float:
    """Runs one chain at each temperature, from one start and on the same batches."""
    if verbose:
        print(f"Choosing among the temperatures {_TEMPERATURES_TO_TRY} on `validation_data`.")
    pilots = [
        RunningChain(member, recipe.at(t), chain_of(member, {})) for t in _TEMPERATURES_TO_TRY
    ]
    _run(engine, pilots, verbose)

    def loss(pilot: RunningChain) -> float:
        return _posterior_of([pilot], likelihood).evaluate(*held_out, verbose=0)["nll"]

    finished = [pilot for pilot in pilots if pilot.is_finished] or _outcome.sound(pilots)
    return min(finished, key=loss).recipe.temperature


def _engine(
    members: list[Member],
    data: _data.TrainingData,
    likelihood: Likelihoods,
    callbacks: list[keras.callbacks.Callback],
    validation_data: Inputs,
    *,
    copies: bool,
) -> Engine:
    can_compile = not callbacks and all(_compiled.can_run(member.model) for member in members)
    if can_compile and isinstance(data, _data.InMemory):
        return _compiled.SideBySide(data, likelihood)
    return ThroughFit(data, likelihood, callbacks, validation_data, copies=copies)


def _posterior_of(chains: Sequence[RunningChain], likelihood: Likelihoods) -> Posterior:
    return Posterior([draw for chain in chains for draw in chain.draws], likelihood)


def _settings(member: Member, recipe: _recipe.Recipe, seed: int) -> dict[str, Any]:
    texts = list(map(priors.describe, member.priors))
    paths = map(path_of, member.model.trainable_weights)
    return {
        "method": "AutoSGHMC",
        "temperature": recipe.temperature,
        "prior": texts[0] if len(set(texts)) == 1 else dict(zip(paths, texts, strict=True)),
        "epochs": recipe.epochs,
        "batch_size": recipe.batch_size,
        "num_data": recipe.num_data,
        "seed": seed,
    }


def _describe_call(
    members: list[Member],
    recipe: _recipe.Recipe,
    likelihood: Likelihoods,
    data: _data.TrainingData,
    seed: int,
) -> dict[str, Any]:
    """What must be the same in two starts of one run. Layers' automatic names need not be."""
    call = _settings(members[0], recipe, seed) | {
        "chains": len(members),
        "prior": [list(map(priors.describe, member.priors)) for member in members],
        "model": [_models.fingerprint(member.model) for member in members],
        "likelihood": repr(likelihood),
        "data": data.fingerprint(),
        "sampler": [recipe.sampler, recipe.draw_steps],
    }
    return json.loads(json.dumps(call))


def _open(
    directory: PathLike | None, workers: Workers, stack: contextlib.ExitStack
) -> Directory | None:
    if directory is None:
        return None
    if workers.are_several:
        rule = "None on several workers; use `fit` with a collector and `BackupAndRestore` there"
        raise ValueError(checks.message("directory", rule, directory))
    return stack.enter_context(
        contextlib.closing(Directory(files.local_path("directory", directory)))
    )


def _priors_from(prior: Any, likelihood: Likelihoods) -> _models.PriorsOf:
    if _is_auto(prior):
        return lambda model: _recipe.priors_for(model, likelihood)
    priors.check_spec(prior)
    return lambda model: priors.resolve(prior, model.trainable_weights)


def _checked_temperature(temperature: Any) -> float:
    if isinstance(temperature, str):
        raise ValueError(checks.message("temperature", "'auto' or a positive number", temperature))
    return checks.positive("temperature", temperature)


def _checked_callbacks(callbacks: Any) -> list[keras.callbacks.Callback]:
    flat = [] if callbacks is None else keras.tree.flatten(callbacks)
    taken = (keras.callbacks.BackupAndRestore, SampleCollector)
    if not all(isinstance(c, keras.callbacks.Callback) and not isinstance(c, taken) for c in flat):
        rule = "Keras callbacks, but no collector or backup, whose work `sample` does itself"
        raise TypeError(checks.message("callbacks", rule, callbacks))
    return flat


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"
