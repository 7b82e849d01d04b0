"""From a model and data to a posterior, in one call."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import Workers, path_of
from tfp_bdl._base import Inputs, Nest, PathLike, Progress, Targets, Verbose, check_verbose, checks
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._inference import chain, compiled
from tfp_bdl._inference.chain import RunningChain, chain_of
from tfp_bdl._inference.data import InMemory, TrainingData, fingerprint_of, held_out_data, read
from tfp_bdl._inference.directory import Directory, StoredChain, by_chain
from tfp_bdl._inference.fitted import ThroughFit
from tfp_bdl._inference.models import (
    Member,
    ModelSource,
    PriorsOf,
    Standardization,
    as_member,
    hash_given_weights,
    likelihood_of,
    make,
    score_start,
    with_others,
)
from tfp_bdl._inference.recipe import Recipe, choose, classifies, priors_for
from tfp_bdl._keras import datasets
from tfp_bdl._model import (
    BATCH_NORM_BATCH_FACTOR,
    Blueprint,
    derive_seed,
    hash_users_code,
    outline_of,
)
from tfp_bdl._posterior import Posterior
from tfp_bdl._store import local_path
from tfp_bdl._units import units_of, with_floors, wrap_in_units
from tfp_bdl.callbacks import SampleCollector
from tfp_bdl.likelihoods import Likelihoods

# MERGED _temperature:
# Choosing a temperature on held-out data: 1, unless a colder one is clearly better.


CANDIDATES = (1.0, 0.3, 0.1)

_STANDARD_ERRORS = 3.0
# The standard error is of the examples alone. Two chains at one temperature can differ by this.
_LEAST_RELATIVE_GAIN = 0.01
_BLOCKS, _ROWS_AT_A_TIME = 32, 2**15


def choose_temperature(pilots: Mapping[float, Posterior], held_out: Rows) -> float:
    """`pilots` has a posterior at each temperature. They are compared on the same examples."""
    totals, sizes = [], []
    for block in _blocks(held_out):
        counts = arrays.example_weights(block.sample_weight)
        if size := streams.count_examples(block) if counts is None else counts.sum():
            totals.append([size * _nll(pilot, block) for pilot in pilots.values()])
            sizes.append(size)
    losses = dict(zip(pilots, np.transpose(totals), strict=True))
    warmest = max(pilots)
    better = [t for t in pilots if _is_clearly_lower(losses[t], losses[warmest], np.array(sizes))]
    return min(better, key=lambda t: losses[t].sum(), default=warmest)


def _nll(posterior: Posterior, block: Rows) -> float:
    x, y, weights = Rows(iter([tuple(block)])) if streams.is_joined(block) else block
    return posterior.evaluate(x, y, sample_weight=weights, verbose=0)["nll"]


def _is_clearly_lower(losses: np.ndarray, baseline: np.ndarray, sizes: np.ndarray) -> bool:
    """Each argument has a total for each block."""
    gains, count = baseline - losses, len(sizes)
    if count < _BLOCKS // 4:
        return False
    error = np.std(gains - gains.sum() * sizes / sizes.sum(), ddof=1) * np.sqrt(count)
    return bool(gains.sum() > max(_STANDARD_ERRORS * error, _LEAST_RELATIVE_GAIN * baseline.sum()))


def _blocks(held_out: Rows) -> Iterator[Rows]:
    """Strided, so that sorted examples give blocks that are alike."""
    num_batches = arrays.count_batches(held_out.x, _ROWS_AT_A_TIME) or _BLOCKS
    for batch in streams.weighted(*held_out, _ROWS_AT_A_TIME):
        lengths = {len(leaf) for leaf in arrays.leaves(batch)}
        count = min(-(-_BLOCKS // num_batches), *lengths) if len(lengths) == 1 else 1
        yield from (arrays.take(batch, slice(start, None, count)) for start in range(count))


# MERGED _job:
# A call of `sample`, checked and with all its choices made.


@dataclasses.dataclass(frozen=True)
class Job:
    """What the chains share, and where each starts.

    Attributes:
        inputs: Those to measure BatchNorm's statistics on, if a model has any.
        first_loss: That of the first chain's initial weights.
        is_borrowed: Whether the model is the user's own, which must be left as it is.
        tunes_temperature: Whether the recipe's is to give way to the best on `held_out`.
    """

    data: TrainingData
    held_out: Rows | None
    inputs: list[Rows]
    likelihood: Likelihoods
    standardization: Standardization
    members: list[Member]
    recipe: Recipe
    seed: int
    first_loss: float
    is_borrowed: bool
    tunes_temperature: bool

    @classmethod
    def prepare(
        cls,
        source: ModelSource,
        data: TrainingData,
        held_out: Rows | None,
        directory: Directory | None,
        *,
        likelihood: Likelihoods,
        prior: priors.PriorSpec | str,
        chains: int,
        seed: int,
        **asked: Any,
    ) -> Self:
        """`asked` is for `_recipe.choose`. Bad input raises here, before any step.

        What an earlier call in `directory` chose stands.
        """
        seeds = [derive_seed(seed, index) for index in range(chains)]
        models = [make(source, data.some, each) for each in seeds]
        likelihood = likelihood_of(models[0], likelihood)
        recipe = choose(models, data, likelihood, **asked)
        is_borrowed = isinstance(source, keras.Model) or len(set(models)) < chains
        tunes = asked["temperature"] is None and bool(held_out) and classifies(likelihood)

        def priors_of(model: keras.Model) -> list[priors.Prior | None]:
            if isinstance(prior, str):
                return priors_for(model, likelihood)
            return priors.resolve(prior, model.trainable_weights)

        first = as_member(models[0], priors_of, seeds[0])
        loss = score_start(first, likelihood, data.to_check())
        if held_out is not None:
            score_start(first, likelihood, held_out)
        if directory is not None:
            call = _identity(models, priors_of, likelihood, data, recipe, is_borrowed=is_borrowed)
            call |= {"seed": seed, "temperature": asked["temperature"] or "auto"}
            call["validation_data"] = fingerprint_of(held_out) if held_out and tunes else None
            directory.claim(json.loads(json.dumps(call)), lambda: _hash_rows(data))
        batches = data.excerpt(BATCH_NORM_BATCH_FACTOR * recipe.batch_size)
        if directory is not None and directory.chosen:
            standardization = Standardization.read(directory.chosen, chains)
            recipe, tunes = recipe.at(directory.chosen["temperature"]), False
            if "units" not in directory.chosen:  # Version 0.2 began it, so it can only be warned.
                Standardization.choose(models[:1], likelihood, batches, has_own_prior=True)
        else:
            has_own_prior = not isinstance(prior, str)
            standardization = Standardization.choose(
                models, likelihood, batches, has_own_prior=has_own_prior
            )
        pairs = dict(zip(models, standardization.units, strict=True))
        wrapped = {model: wrap_in_units(model, units) for model, units in pairs.items()}
        models = [wrapped[model] for model in models]
        likelihood = with_floors(likelihood, standardization.floors)
        if models[0] is not first.model:
            first = as_member(models[0], priors_of, seeds[0])
            loss = score_start(first, likelihood, data.to_check())
        members = with_others(first, models[1:], seeds[1:], priors_of, likelihood, data.some)
        inputs = batches if any(member.refresher for member in members) else []
        for member in members:
            if member.refresher:  # So that it is traced on this thread, and fails early if at all.
                member.refresher.statistics(member.model.get_weights(), inputs[:1])
        made = data, held_out, inputs, likelihood, standardization, members, recipe
        return cls(*made, seed, loss, is_borrowed, tunes)

    def at(self, temperature: float) -> Self:
        return dataclasses.replace(self, recipe=self.recipe.at(temperature))

    def best_temperature(self, verbose: Verbose) -> float:
        """Runs one chain at each, from one start and on the same batches."""
        if verbose:
            print(f"Choosing among the temperatures {CANDIDATES} on `validation_data`.")
        first = self.members[0]
        pilots = [
            RunningChain(first, self.recipe.at(temperature), self.inputs, chain_of(first, {}))
            for temperature in CANDIDATES
        ]
        self.run(pilots, [], verbose)
        finished = [pilot for pilot in pilots if pilot.is_finished] or chain.sound(pilots)
        assert self.held_out is not None
        posteriors = {pilot.recipe.temperature: self.posterior_of([pilot]) for pilot in finished}
        return choose_temperature(posteriors, self.held_out)

    def start(self, directory: Directory | None) -> list[RunningChain]:
        """Each chain, at its start or where the directory has it."""
        chains = [chain_of(member, self._settings(member)) for member in self.members]
        shared = [self.recipe] * len(chains), [self.inputs] * len(chains)
        if directory is None:
            return list(map(RunningChain, self.members, *shared, chains))
        chosen = {"seed": self.seed, "temperature": self.recipe.temperature}
        folders = directory.folders(
            chains, self.likelihood, chosen | self.standardization.as_json()
        )
        return list(map(StoredChain, self.members, *shared, folders))

    def run(
        self,
        chains: list[RunningChain],
        callbacks: list[keras.callbacks.Callback],
        verbose: Verbose,
    ) -> None:
        length = self.recipe.steps
        progress = Progress(verbose, length * len(chains), unit="step")

        def report() -> None:
            progress.move_to(sum(length if chain.has_ended else chain.step for chain in chains))

        try:
            self._loop(callbacks).run([chain for chain in chains if not chain.has_ended], report)
        finally:
            progress.finish()

    def posterior_of(self, chains: Sequence[RunningChain]) -> Posterior:
        return Posterior([draw for chain in chains for draw in chain.draws], self.likelihood)

    def _loop(self, callbacks: list[keras.callbacks.Callback]) -> compiled.SideBySide | ThroughFit:
        can_compile = not callbacks and all(compiled.can_run(each.model) for each in self.members)
        if can_compile and isinstance(self.data, InMemory):
            return compiled.SideBySide(self.data, self.likelihood)
        held_out = self.held_out and keras.utils.pack_x_y_sample_weight(*self.held_out)
        return ThroughFit(self.data, self.likelihood, callbacks, held_out, copies=self.is_borrowed)

    def _settings(self, member: Member) -> dict[str, Any]:
        texts = list(map(priors.describe, member.priors))
        paths = map(path_of, member.model.trainable_weights)
        units = units_of(member.model)
        standardized = ["x"] * bool(units.inputs) + ["y"] * bool(units.outputs)
        optional: dict[str, Any] = {"columns": self.data.columns, "standardized": standardized}
        optional["has_noise_floor"] = any(self.standardization.floors)
        return {
            "method": "AutoSGHMC",
            "temperature": self.recipe.temperature,
            "prior": texts[0] if len(set(texts)) == 1 else dict(zip(paths, texts, strict=True)),
            "epochs": self.recipe.epochs,
            "batch_size": self.recipe.batch_size,
            "num_data": self.recipe.num_data,
            "seed": self.seed,
        } | {name: value for name, value in optional.items() if value}


def _identity(
    models: Sequence[keras.Model],
    priors_of: PriorsOf,
    likelihood: Likelihoods,
    data: TrainingData,
    recipe: Recipe,
    *,
    is_borrowed: bool,
) -> dict[str, Any]:
    """What must be the same in two starts of one run."""
    return {
        "chains": len(models),
        "model": by_chain(Blueprint.of(model).identity() for model in models),
        "code": hash_users_code(models, likelihood),
        "given weights": by_chain(
            hash_given_weights(model, is_borrowed=is_borrowed) for model in models
        ),
        "prior": by_chain(list(map(priors.describe, priors_of(model))) for model in models),
        "likelihood": repr(likelihood),
        "likelihood's settings": outline_of(likelihood),
        "data": data.fingerprint(recipe.epochs),
        "columns": data.columns,
        "epochs": recipe.epochs,
        "batch_size": recipe.batch_size,
        "num_data": recipe.num_data,
        "draws": recipe.draw_steps,
    }


def _hash_rows(data: TrainingData) -> str | None:
    return arrays.digest(data.rows) if isinstance(data, InMemory) else None


# MERGED _sample


def sample(
    model: ModelSource,
    x: Inputs,
    y: Targets = None,
    *,
    likelihood: Likelihoods = None,
    sample_weight: Nest = None,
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
    With the automatic prior and untrained weights, the data may be in any units: it is standardised
    inside, and the posterior answers in those units. A chain that diverges is left out, with a
    warning. After Ctrl-C it returns the draws taken so far, if there are any.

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
        x: The inputs, in any form that `Posterior` takes. A dataset gives shuffled `(x, y)`, or
            `(x, y, sample_weight)`.
        y: Their targets; None with a dataset.
        likelihood: One, or a list or dict with one per head. By default the compiled loss.
        sample_weight: What multiplies the log-likelihood of each example, or of each target; for
            several heads, one array or one for each. A target of weight 0 is never read, so it may
            be NaN or out of range.
        prior: A `priors.Prior` for every variable, a dict from regular expressions on their paths
            to priors, or None to leave it to the model's regularizers. `"auto"` refuses those.
        chains: How many to run. More chains help more than longer ones.
        epochs: The length of each chain.
        batch_size: Examples per step. A dataset keeps its own batches.
        temperature: 1 samples the Bayesian posterior, and less a colder one. `"auto"` is 1, but for
            a convolutional classifier that is large for its images.
        num_data: The number of training examples, for a dataset that does not say how long it is.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a finite dataset. A classifier's
            `"auto"` temperature is then 1, unless a colder one is clearly better on it, which
            takes three more chains to find out. Callbacks see its loss.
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
            does not suit it, there is no likelihood, `epochs` is too few to sample, or the data is
            far from unit scale and cannot be standardised.
        FileExistsError: If `directory` belongs to another run. The message says what differs.
        FloatingPointError: If every chain diverges.
    """
    options: dict[str, Any] = {
        "likelihood": likelihood,
        "prior": prior if _is_auto(prior) else priors.check_spec(prior),
        "chains": checks.integer("chains", chains),
        "epochs": checks.optional_integer("epochs", epochs),
        "batch_size": checks.optional_integer("batch_size", batch_size),
        "temperature": None if _is_auto(temperature) else _checked_temperature(temperature),
    }
    callbacks, verbose = _checked_callbacks(callbacks), check_verbose(verbose)
    data = read(x, y, sample_weight, num_data)
    held_out = held_out_data(validation_data, data.columns)
    workers = Workers(model if isinstance(model, keras.Model) else None)
    with datasets.unmoved(x), _opened(directory, workers) as place:
        earlier = place.chosen if place else {}
        seed = workers.on_chief(lambda: checks.seed(earlier.get("seed") if seed is None else seed))
        job = Job.prepare(model, data, held_out, place, seed=seed, **options)
        if job.tunes_temperature:
            job = job.at(job.best_temperature(verbose))
        running = job.start(place)
        if verbose:
            print(chain.plan(running))
        with chain.keeping_draws(running):
            job.run(running, callbacks, verbose)
        chain.give_up_strays(running, job.first_loss)
    posterior = job.posterior_of(chain.sound(running))
    if verbose:
        with chain.keeping_draws(running):
            print(chain.agreement(posterior, data.some.x))
    return posterior


def _opened(
    directory: PathLike | None, workers: Workers
) -> contextlib.AbstractContextManager[Directory | None]:
    if directory is None:
        return contextlib.nullcontext()
    if workers.are_several:
        rule = "None on several workers; use `fit` with a collector and `BackupAndRestore` there"
        raise ValueError(checks.message("directory", rule, directory))
    return contextlib.closing(Directory(local_path("directory", directory)))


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
