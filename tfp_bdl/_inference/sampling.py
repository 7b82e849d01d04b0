"""`sample`: from a model and data to a posterior, in one call."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import Workers, path_of
from tfp_bdl._base import (
    Inputs,
    Nest,
    PathLike,
    Progress,
    Targets,
    Verbose,
    check_verbose,
    checks,
    warn,
)
from tfp_bdl._chain import Recorder, can_compile_loop, new_chain
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._inference import recipe as recipes
from tfp_bdl._inference.chain import RunningChain, SideBySide
from tfp_bdl._inference.data import InMemory, TrainingData, fingerprint_of, held_out_data, read
from tfp_bdl._inference.directory import SampleDirectory, identify_call
from tfp_bdl._inference.fitted import ThroughFit
from tfp_bdl._inference.models import (
    ChainStart,
    ModelSource,
    Standardization,
    initial_loss,
    likelihood_of,
    make_model,
    start_chains,
)
from tfp_bdl._keras import datasets
from tfp_bdl._model import BATCH_NORM_BATCH_FACTOR, derive_seed
from tfp_bdl._posterior import (
    BATCH_SIZE,
    FEWEST_DRAWS,
    LARGEST_R_HAT,
    Posterior,
    chain_labels,
    median_of_finite,
    read_draws,
    scalar_columns,
    split_r_hat,
)
from tfp_bdl._store import Chain, local_path
from tfp_bdl._units import units_of, with_floors, wrap_in_units
from tfp_bdl.callbacks import SampleCollector
from tfp_bdl.likelihoods import Likelihoods

_HARMLESS_EXCESS_LOSS = 0.5  # In nats for each example.
_MOST_OUTPUTS = 2**24  # The most numbers that are predicted to tell whether the chains agree.
_IF_DIVERGED = "Look for extreme features or targets, or choose a narrower `prior`."
_IF_STOPPED = "Ctrl-C, a callback such as `EarlyStopping`, or the end of a generator does that."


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

    Settings that you leave out are chosen from the data, and `Posterior.settings` lists them. With
    the automatic prior and untrained weights, the data may be in any units: `sample` standardises
    it, and the posterior predicts in the original units. A chain that diverges is left out, with a
    warning. After Ctrl-C, `sample` returns the draws taken so far, if there are any.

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
        model: A function that makes a Keras model, which is called once for each chain. You may
            instead give a built model, which is not changed. Every chain then starts from its
            weights, so the chains differ less.
        x: The inputs, in any form that `Posterior` takes. A dataset must yield shuffled batches of
            `(x, y)` or `(x, y, sample_weight)`.
        y: The targets, or None with a dataset.
        likelihood: One likelihood, or a list or dict with one per head. By default it is read from
            the compiled loss.
        sample_weight: Multiplies the log-likelihood of each example, or of each target. With
            several heads, give one array, or one for each head. A target of weight 0 is never
            read, so it may be NaN or out of range.
        prior: A `priors.Prior` for every variable, a dict from regular expressions on the
            variables' paths to priors, or None to use the model's regularizers as the prior.
            `"auto"` refuses a model that has regularizers.
        chains: The number of chains. More chains help more than longer ones.
        epochs: The length of each chain.
        batch_size: The number of examples in a step. A dataset keeps its own batches.
        temperature: 1 samples the Bayesian posterior, and a lower value samples a colder one.
            `"auto"` is 1, except for a convolutional classifier with many weights for its images.
        num_data: The number of training examples, for a dataset that does not say how long it is.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a finite dataset. A classifier's
            `"auto"` temperature is then 1, unless a colder one is clearly better on this data.
            Finding that out takes three more chains. Callbacks see the loss on this data.
        directory: Where to keep the draws, instead of in memory, with a backup of each chain. The
            same call then resumes after a kill, and `Posterior.load` opens the directory.
        callbacks: Keras callbacks. The chains then run through `fit`, one after another, which on
            small data is many times slower.
        seed: Sets the initial weights, the batches and the noise. With None, a seed is drawn, which
            `keras.utils.set_random_seed` controls.
        verbose: 0 prints nothing. Otherwise `sample` prints what it chose, its progress, and
            whether the chains agree.

    Returns:
        The draws of all the chains, with equal shares. There are at most 100 for each chain, and
            they take at most 1 GiB in all.

    Raises:
        ValueError: Before any step, if the data is empty or not finite, the model is unbuilt or
            does not suit the data, there is no likelihood, `epochs` is too few to sample, or the
            data is far from unit scale and cannot be standardised.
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
    with datasets.keeping_position(x), _opened(directory, workers) as opened:
        if seed is None and opened is not None:
            seed = opened.chosen().get("seed")
        seed = workers.on_chief(functools.partial(checks.seed, seed))
        job = _Job.prepare(model, data, held_out, opened, seed=seed, **options)
        if job.tunes_temperature:
            job.recipe = job.recipe.at(job.best_temperature(verbose))
        running = job.make_chains(opened)
        if verbose:
            print(_describe_plan(running))
        with _keeping_draws(running):
            job.run(running, callbacks, verbose)
        _drop_high_loss_chains(running, job.first_loss)
    posterior = job.posterior_of(_chains_with_draws(running))
    if verbose:
        with _keeping_draws(running):
            print(_describe_agreement(posterior, data.some.x))
    return posterior


@dataclasses.dataclass
class _Job:
    """A call of `sample` that has been checked: what its chains share, and where each starts.

    Attributes:
        inputs: The batches to measure BatchNorm's statistics on, if a model has BatchNorm.
        first_loss: The loss of the first chain's initial weights.
        is_users_model: Whether the model is the user's own, which must not be changed.
        tunes_temperature: Whether pilot chains are to choose the temperature on `held_out`.
    """

    data: TrainingData
    held_out: Rows | None
    inputs: list[Rows]
    likelihood: Likelihoods
    standardization: Standardization
    starts: list[ChainStart]
    recipe: recipes.Recipe
    seed: int
    first_loss: float
    is_users_model: bool
    tunes_temperature: bool

    @classmethod
    def prepare(
        cls,
        source: ModelSource,
        data: TrainingData,
        held_out: Rows | None,
        directory: SampleDirectory | None,
        *,
        likelihood: Likelihoods,
        prior: priors.PriorSpec | str,
        chains: int,
        seed: int,
        **asked: Any,
    ) -> Self:
        """Bad input raises here, before any step. `asked` is passed on to `recipe.choose`.

        What an earlier call in `directory` chose is kept.
        """
        seeds = [derive_seed(seed, index) for index in range(chains)]
        models = [make_model(source, data.some, each) for each in seeds]
        likelihood = likelihood_of(models[0], likelihood)
        recipe = recipes.choose(models, data, likelihood, **asked)
        is_users_model = isinstance(source, keras.Model) or len(set(models)) < chains
        tunes = asked["temperature"] is None and bool(held_out) and recipes.classifies(likelihood)
        forward_batch_size = BATCH_NORM_BATCH_FACTOR * recipe.batch_size
        score = functools.partial(initial_loss, batch_size=max(forward_batch_size, BATCH_SIZE))

        def priors_of(model: keras.Model) -> list[priors.Prior | None]:
            if isinstance(prior, str):
                return recipes.priors_for(model, likelihood)
            return priors.resolve(prior, model.trainable_weights)

        first = ChainStart.of(models[0], priors_of, seeds[0])
        loss = score(first, likelihood, data.to_check())
        if held_out is not None:
            score(first, likelihood, held_out)
        if directory is not None:
            call = identify_call(
                models, priors_of, likelihood, data, recipe, is_users_model=is_users_model
            )
            call |= {"seed": seed, "temperature": asked["temperature"] or "auto"}
            call["validation_data"] = fingerprint_of(held_out) if held_out and tunes else None
            directory.claim(call, data)

        batches = data.excerpt(forward_batch_size)
        if chosen := directory and directory.chosen():
            standardization = Standardization.read(chosen, chains)
            recipe, tunes = recipe.at(chosen["temperature"]), False
            if "units" not in chosen:  # Version 0.2 began the run, so this only warns of the units.
                Standardization.choose(models[:1], likelihood, batches, has_own_prior=True)
        else:
            has_own_prior = not isinstance(prior, str)
            standardization = Standardization.choose(
                models, likelihood, batches, has_own_prior=has_own_prior
            )
        units = dict(zip(models, standardization.units, strict=True))
        wrapped = {model: wrap_in_units(model, each) for model, each in units.items()}
        models = [wrapped[model] for model in models]
        likelihood = with_floors(likelihood, standardization.floors)
        if models[0] is not first.model:
            first = ChainStart.of(models[0], priors_of, seeds[0])
            loss = score(first, likelihood, data.to_check())

        starts = start_chains(first, models, seeds, priors_of, data.some)
        inputs = batches if any(start.refresher for start in starts) else []
        for start in starts:
            if start.refresher:  # This traces the pass on the main thread, and fails early.
                start.refresher.statistics(start.model.get_weights(), inputs[:1])
        made = data, held_out, inputs, likelihood, standardization, starts, recipe
        return cls(*made, seed, loss, is_users_model, tunes)

    def best_temperature(self, verbose: Verbose) -> float:
        """Runs a pilot chain at each temperature, all from one start and on the same batches."""
        temperatures, first = recipes.PILOT_TEMPERATURES, self.starts[0]
        if verbose:
            print(f"Choosing among the temperatures {temperatures} on `validation_data`.")
        pilots = [
            RunningChain(first, self.recipe.at(each), Recorder(self._new_chain(first)), self.inputs)
            for each in temperatures
        ]
        self.run(pilots, [], verbose)
        finished = [pilot for pilot in pilots if pilot.is_finished] or _chains_with_draws(pilots)
        assert self.held_out is not None
        posteriors = {pilot.recipe.temperature: self.posterior_of([pilot]) for pilot in finished}
        return recipes.choose_temperature(posteriors, self.held_out)

    def make_chains(self, directory: SampleDirectory | None) -> list[RunningChain]:
        """Each chain, at its start or at its checkpoint in `directory`."""
        chains = list(map(self._new_chain, self.starts))
        if directory is None:
            return [
                RunningChain(start, self.recipe, Recorder(chain), self.inputs)
                for start, chain in zip(self.starts, chains, strict=True)
            ]
        chosen = {"seed": self.seed, "temperature": self.recipe.temperature}
        chosen |= self.standardization.as_json()
        running, stored = [], directory.open_chains(chains, self.likelihood, chosen)
        for start, (recorder, checkpoint) in zip(self.starts, stored, strict=True):
            running.append(RunningChain(start, self.recipe, recorder, self.inputs))
            running[-1].resume_from(checkpoint)
        return running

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

        runner: SideBySide | ThroughFit | None = None if callbacks else self._compiled_runner
        if runner is None:
            held_out = self.held_out and keras.utils.pack_x_y_sample_weight(*self.held_out)
            runner = ThroughFit(
                self.data, self.likelihood, callbacks, held_out, copies=self.is_users_model
            )
        try:
            runner.run([chain for chain in chains if not chain.has_ended], report)
        finally:
            progress.finish()

    def posterior_of(self, chains: Sequence[RunningChain]) -> Posterior:
        draws = [draw for chain in chains for draw in chain.recorder.in_order()]
        return Posterior(draws, self.likelihood)

    @functools.cached_property
    def _compiled_runner(self) -> SideBySide | None:
        """None if the data or a model needs `fit`."""
        can_compile = all(can_compile_loop(start.model) for start in self.starts)
        if can_compile and isinstance(self.data, InMemory):
            return SideBySide(self.data.rows, self.likelihood)
        return None

    def _new_chain(self, start: ChainStart) -> Chain:
        pairs = zip(start.model.trainable_weights, start.priors, strict=True)
        return new_chain(start.function, start.weights, self._settings(start), pairs)

    def _settings(self, start: ChainStart) -> dict[str, Any]:
        """The chain's part of `Posterior.settings`."""
        texts = list(map(priors.describe, start.priors))
        paths = map(path_of, start.model.trainable_weights)
        units = units_of(start.model)
        scalings = {"x": units.inputs, "y": units.outputs}
        optional = {
            "columns": self.data.columns,
            "standardized": [name for name, scaling in scalings.items() if scaling],
            "has_noise_floor": any(self.standardization.floors),
        }
        return {
            "method": "AutoSGHMC",
            "temperature": self.recipe.temperature,
            "prior": texts[0] if len(set(texts)) == 1 else dict(zip(paths, texts, strict=True)),
            "epochs": self.recipe.epochs,
            "batch_size": self.recipe.batch_size,
            "num_data": self.recipe.num_data,
            "seed": self.seed,
        } | {name: value for name, value in optional.items() if value}


@contextlib.contextmanager
def _keeping_draws(chains: Sequence[RunningChain]) -> Iterator[None]:
    """Neither Ctrl-C nor an error after the last step loses the draws that have been taken."""
    try:
        yield
    except KeyboardInterrupt:
        if not any(chain.has_draws for chain in chains):
            raise
    except Exception as error:
        if not (any(c.has_draws for c in chains) and all(c.has_ended for c in chains)):
            raise
        warn(f"The posterior is whole, but after the last step there was an error: {error!r}")


def _drop_high_loss_chains(chains: Sequence[RunningChain], first_loss: float) -> None:
    """A chain can blow up and yet stay finite. Its draws would then spoil the posterior."""
    losses = {chain: float(np.median(chain.losses)) for chain in chains if chain.has_draws}
    best = min(losses.values(), default=first_loss)
    for chain, loss in losses.items():
        # On few examples, or with many outputs for each, healthy chains differ by more.
        by_chance = 20 / chain.recipe.num_data
        if loss > best + max(_HARMLESS_EXCESS_LOSS + by_chance, (first_loss - best) / 2):
            chain.drop(f"its loss stayed at {loss:.3g}, where another's was {best:.3g}")


def _chains_with_draws(chains: Sequence[RunningChain]) -> list[RunningChain]:
    """Warns of any chain that did not finish, and raises if no chain has a draw."""
    diverged = [f"Chain {i} diverged: {c.fault}." for i, c in enumerate(chains) if c.fault]
    stopped = [
        f"Chain {i} was stopped at step {chain.step} of {chain.recipe.steps}."
        for i, chain in enumerate(chains)
        if not chain.has_ended
    ]
    sentences = []
    if diverged:
        sentences += [*diverged, _IF_DIVERGED]
    if stopped:
        sentences += [*stopped, _IF_STOPPED]
    problems, kept = " ".join(sentences), [chain for chain in chains if chain.has_draws]
    if not kept:
        raise (FloatingPointError if diverged else RuntimeError)(f"No chain has a draw. {problems}")
    if problems:
        count = sum(len(chain.recorder.draws) for chain in kept)
        warn(f"{problems} The posterior has {count} draws, of {len(kept)} of {len(chains)} chains.")
    return kept


def _describe_plan(chains: Sequence[RunningChain]) -> str:
    settings, draws = chains[0].recorder.chain.settings, len(chains[0].recipe.draw_steps)
    if isinstance(prior := settings["prior"], dict):
        kinds = dict.fromkeys(re.sub("<array .*?>", "...", str(each)) for each in prior.values())
        prior = ", ".join(kinds) + ", by variable"
    text = (
        f"Sampling {len(chains)} chains of {settings['epochs']} epochs, in batches of "
        f"{settings['batch_size']}, at temperature {settings['temperature']:g}, and keeping "
        f"{draws} draws of each. Prior: {prior}."
    )
    if standardized := settings.get("standardized"):
        text += f" Standardised inside: {' and '.join(standardized)}."
    return text


def _describe_agreement(posterior: Posterior, x: Nest) -> str:
    """Says whether the chains predict alike on the inputs `x`."""
    chains = chain_labels(posterior)
    if len(chains) < 2 or min(map(len, chains)) < FEWEST_DRAWS:
        return "There are too few chains or draws to tell whether the chains agree."
    if streams.is_joined(streams.Rows(x)):
        x = iter([(x,)])  # Only a dataset's batch stays whole.
    else:
        one = posterior[0].predict_draws(arrays.take(x, slice(1)), verbose=0)
        outputs = len(posterior) * sum(head.size for head in arrays.leaves(one))
        x = arrays.take(x, slice(max(_MOST_OUTPUTS // outputs, 1)))
    heads = read_draws(posterior, x, batch_size=BATCH_SIZE, verbose=0).heads
    r_hat = median_of_finite(split_r_hat(scalar_columns(heads), chains))
    if r_hat <= LARGEST_R_HAT:
        return f"The {len(chains)} chains agree: the median R-hat of a prediction is {r_hat:.2f}."
    return (
        f"The {len(chains)} chains do not agree: the median R-hat of a prediction is {r_hat:.2f}. "
        "Each saw part of the posterior, as is usual for a network; more chains would see more."
    )


def _opened(
    directory: PathLike | None, workers: Workers
) -> contextlib.AbstractContextManager[SampleDirectory | None]:
    if directory is None:
        return contextlib.nullcontext()
    if workers.are_several:
        rule = "None on several workers; use `fit` with a collector and `BackupAndRestore` there"
        raise ValueError(checks.message("directory", rule, directory))
    return contextlib.closing(SampleDirectory(local_path("directory", directory)))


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
