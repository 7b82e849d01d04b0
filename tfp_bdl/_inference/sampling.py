"""`sample`: from a model and data to a posterior, in one call."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import replicas
from tfp_bdl._base import (
    Inputs,
    Nest,
    PathLike,
    Targets,
    Verbose,
    check_verbose,
    checks,
    warn,
)
from tfp_bdl._inference.budget import Budget, Forecast, describe_duration
from tfp_bdl._inference.chain import RunningChain
from tfp_bdl._inference.closing import closing_line
from tfp_bdl._inference.data import held_out_data, read
from tfp_bdl._inference.directory import SampleDirectory
from tfp_bdl._inference.job import Job, run_chains
from tfp_bdl._inference.origins import Asked, CarriedOn, FromScratch, ModelSource
from tfp_bdl._inference.shares import require_same_call, run_shares, with_chiefs_weights
from tfp_bdl._keras import datasets
from tfp_bdl._posterior import (
    Posterior,
)
from tfp_bdl.callbacks import SampleCollector
from tfp_bdl.likelihoods import Likelihoods

_HARMLESS_EXCESS_LOSS = 0.5  # In nats for each example.
_IF_DIVERGED = "Look for extreme features or targets, or choose a narrower `prior`."
_IF_STOPPED = (
    "Ctrl-C, an error, a callback such as `EarlyStopping`, or a generator's end does that."
)


def sample(
    model: ModelSource | Posterior,
    x: Inputs,
    y: Targets = None,
    *,
    likelihood: Likelihoods = None,
    sample_weight: Nest = None,
    prior: priors.PriorSpec | Literal["auto"] = "auto",
    chains: int | None = None,
    epochs: int | None = None,
    max_seconds: float | None = None,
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

    Settings that you leave out are chosen from the model and the data, and `Posterior.settings`
    lists them. With the automatic prior and untrained weights, the data may be in any units:
    `sample` standardises it, and the posterior predicts in the original units.

    A chain that diverges is left out, with a warning. After Ctrl-C, `sample` returns the draws
    taken so far, if there are any. Without a `directory`, it does the same after an error, with a
    warning, once a chain has finished.

    After `jax.distributed.initialize`, every process must make the same call, with all the data.
    Each runs its share of the chains, and returns the whole posterior. Only the first one prints.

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
            weights, so the chains differ less. Or give a `Posterior` of `sample` or of a sampler's
            collector, to carry each chain on from its last draw. `x` and `y` are then all the data,
            old and new, and the settings that you leave out are the posterior's, or are chosen anew
            where the data's size matters. The result has only the new draws.
        x: The inputs, in any form that `Posterior` takes. A dataset must yield shuffled batches of
            `(x, y)` or `(x, y, sample_weight)`.
        y: The targets, or None with a dataset.
        likelihood: One likelihood, or a list or dict with one per head. By default it is read from
            the compiled loss, such as a cross-entropy. A classifier's takes probabilities if the
            model ends in Keras's softmax or sigmoid.
        sample_weight: Multiplies the log-likelihood of each example, or of each target. With
            several heads, give one array, or one for each head. A target of weight 0 is never
            read, so it may be NaN or out of range.
        prior: A `priors.Prior` for every variable, a dict from regular expressions on the
            variables' paths to priors, or None to use the model's regularizers as the prior.
            With `"auto"`, a variable's regularizer is its prior, the scale of any other kernel is
            inferred, and weights that are already trained are their prior's centre.
        chains: The number of chains. More chains help more than longer ones. By default there are
            4, or as many as a posterior or a `directory` has. There are up to 32 if that keeps
            every accelerator and process busy, and up to 16 if one accelerator runs them at
            almost no further cost.
        epochs: The length of each chain. By default it suits the work of a step and the data's
            size. With `max_seconds`, it is the most that a chain may have.
        max_seconds: A budget of wall time for the whole call. `sample` times a few steps, and then
            chooses as many epochs as fit, with smaller batches if that is few. So one seed can give
            different runs. No chain is cut off, so slow callbacks, or a machine that gets busier,
            can take it past the budget.
        batch_size: The number of examples in a step. A dataset keeps its own batches.
        temperature: 1 samples the Bayesian posterior, and a lower value samples a colder one.
            `"auto"` is 1, except for a classifier with many weights for its examples. Short pilot
            chains then choose it, on held-out training rows that the final chains use too. If an
            ensemble that stops early does best there, they shorten the chains too. For a large
            dataset, augmented images or a very short run, it follows from the model's size.
        num_data: The number of training examples, for a dataset that does not say how long it is.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a finite dataset. Any pilot chains
            are scored on it, instead of on training rows. Callbacks see the loss on this data.
        directory: Where to keep the draws, instead of in memory, with a backup of each chain. The
            same call then resumes after a kill, with the length and settings that it chose, and
            the same call with more `chains` adds them. `Posterior.load` opens the directory. It may
            be a bucket's address, such as `"gs://bucket/run"`. Several processes must share it.
        callbacks: Keras callbacks. The chains then run through `fit`, one after another, which on
            small data is many times slower.
        seed: Sets the initial weights, the batches and the noise. With None, a seed is drawn, which
            `keras.utils.set_random_seed` controls.
        verbose: 0 prints nothing. Otherwise `sample` prints what it chose, how long it expects to
            take, its progress, and whether the chains agree.

    Returns:
        The draws of all the chains, with equal shares. There are at most 100 for each chain, and
            they take at most 1 GiB in all.

    Raises:
        ValueError: Before any step, if the data is empty or not finite, the model is unbuilt or
            does not suit the data, there is no likelihood, `epochs` or `max_seconds` is too small
            to sample, the data is far from unit scale and cannot be standardised, a posterior has
            no chains to carry on, or the model has weight constraints or variational layers. Also
            if processes make different calls, or do not share `directory`.
        FileExistsError: If `directory` belongs to another run. The message says what differs.
        FloatingPointError: If every chain diverges.
    """
    team = replicas.new_team(model if isinstance(model, keras.Model) else None)
    with team.leaving_on_error(), contextlib.ExitStack() as stack:
        budget = Budget(max_seconds)
        origin = CarriedOn(model) if isinstance(model, Posterior) else FromScratch(model)
        asked = Asked(
            likelihood,
            prior if _is_auto(prior) else priors.check_spec(prior),
            checks.optional_integer("chains", chains),
            checks.optional_integer("epochs", epochs),
            checks.optional_integer("batch_size", batch_size),
            None if _is_auto(temperature) else _checked_temperature(temperature),
            has_budget=max_seconds is not None,
            is_users_temperature=not _is_auto(temperature),
        )
        callbacks, verbose = _checked_callbacks(callbacks), check_verbose(verbose)
        verbose = verbose if team.is_chief else 0
        data = read(x, y, sample_weight, num_data, origin.columns)
        held_out = held_out_data(validation_data, data.columns)
        if team.are_in_step:
            _check_for_workers(data.batch_size or asked.batch_size, max_seconds)
        seed = None if seed is None else checks.seed(seed)
        given = {"has a directory": directory is not None, "has validation_data": bool(held_out)}
        given |= {"carries on a posterior": isinstance(model, Posterior)}
        numbers = {"chains": asked.chains, "max_seconds": budget.max_seconds, "seed": seed}
        require_same_call(team, given | numbers)

        stack.enter_context(datasets.keeping_position(x))
        stack.enter_context(with_chiefs_weights(team, model))
        opened = None
        if directory is not None:
            opened = stack.enter_context(SampleDirectory.opened(directory, data, team))
        if seed is None and opened is not None and opened.has_run:
            seed = opened.seed
        seed = team.from_chief(checks.seed(seed))  # All draw, so that their generators keep step.
        asked = origin.complete(asked, data)
        job = Job.prepare(origin, asked, data, held_out, callbacks, opened, seed, team)
        is_timed = (verbose or asked.has_budget) and team.is_chief and not team.are_in_step
        running = _run(job, budget if is_timed else None, opened, verbose)
        _drop_high_loss_chains(running, job, opened.earlier_chains if opened else 0)
        if opened is not None:
            with _keeping_draws(running, after_errors=False), team.leaving_on_error():
                opened.flush()
                team.wait()  # So that any process can load the whole directory.
    posterior = job.posterior_of(_chains_with_draws(running))
    if verbose:
        with _keeping_draws(running, after_errors=True):
            print(closing_line(posterior, data.some, held_out))
    return posterior


def _run(
    job: Job,
    budget: Budget | None,
    directory: SampleDirectory | None,
    verbose: Verbose,
) -> list[RunningChain]:
    """Settles the length and the temperature, and runs the chains. `budget` makes it time them."""
    path = directory.store.path if directory else None
    forecast = budget and Forecast(job.inputs, path, budget.trial_seconds)
    if budget and forecast and budget.max_seconds and not job.is_resumed:
        job.fit_into(budget, lambda n: forecast.seconds(job.stages(n, verbose)))
    if job.asked.has_budget:
        job.follow_chiefs_plan()

    if job.pilots:
        pilots = job.pilot_chains()
        if verbose:
            rows = "`validation_data`" if job.held_out else "some held-out training rows"
            text = f"Choosing the temperature by {len(pilots)} pilot chains, scored on {rows}."
            if forecast:
                seconds = forecast.seconds(job.stages(job.recipe.epochs, verbose))
                text += f" With the chains, that will take {describe_duration(seconds)}."
            print(text)
        run = functools.partial(run_chains, job.pilots_runner, verbose=verbose)
        run_shares(job.team, pilots, run, only_on_chief=job.are_pilots_chiefs)
        job.follow_best_pilots([p for p in pilots if p.is_finished] or _chains_with_draws(pilots))

    if not job.is_resumed:
        _warn_if_short(job)
    running = job.make_chains(directory)
    left = [chain.planned for chain in job.team.own_share(running) if not chain.has_ended]
    seconds = forecast.seconds([job.last_stage(left, verbose)]) if forecast else 0.0
    if verbose:
        duration = f" That will take {describe_duration(seconds)}." if seconds else ""
        print(_describe_plan(running) + duration)
    if job.is_resumed and budget and seconds > max(budget.left, 0):
        warn(
            f"A resumed run keeps its plan, whose rest takes {describe_duration(seconds)}. That is "
            "more than `max_seconds` leaves."
        )
    # A directory loses nothing to an error, which the user can then mend before resuming.
    with _keeping_draws(running, after_errors=directory is None):
        run = functools.partial(run_chains, job.runner, verbose=verbose)
        run_shares(job.team, running, run, directory)
    return running


def _warn_if_short(job: Job) -> None:
    recipe = job.recipe
    if recipe.temperature < 1 and not job.asked.is_users_temperature:
        return  # Such chains mostly optimise, and their spread is not meant to be exact.
    if problem := recipe.sampler.shortfall(recipe.batch_size, recipe.temperature):
        limit = "max_seconds" if job.is_by_budget else "epochs"
        warn(f"Each chain {problem}, so its draws may be too far apart. Raise `{limit}`.")


@contextlib.contextmanager
def _keeping_draws(chains: Sequence[RunningChain], *, after_errors: bool) -> Iterator[None]:
    """Ctrl-C loses no draw, and an error after the last step loses none.

    With `after_errors`, nor does an error at any time after a chain has finished.
    """
    try:
        yield
    except KeyboardInterrupt:
        if not any(chain.has_draws for chain in chains):
            raise
    except Exception as error:
        if any(c.has_draws for c in chains) and all(c.has_ended for c in chains):
            warn(f"The posterior is whole, but after the last step there was an error: {error!r}")
        elif after_errors and any(chain.is_finished for chain in chains):
            warn(f"An error ended the run, and the draws taken before it are kept: {error!r}")
        else:
            raise


def _drop_high_loss_chains(chains: Sequence[RunningChain], job: Job, earlier: int) -> None:
    """A chain can blow up and yet stay finite. Its draws would then spoil the posterior.

    The first `earlier` chains keep their files, which an earlier call's posterior may still read.
    """
    first_loss, own = job.first_loss, job.team.own_share(chains)
    losses = {chain: float(np.median(chain.losses)) for chain in chains if chain.has_draws}
    best = min(losses.values(), default=first_loss)
    for chain, loss in losses.items():
        # On few examples, or with many outputs for each, healthy chains differ by more.
        by_chance = 20 / chain.recipe.num_data
        if loss > best + max(_HARMLESS_EXCESS_LOSS + by_chance, (first_loss - best) / 2):
            chain.fault = f"its loss stayed at {loss:.3g}, where another's was {best:.3g}"
            if chain in own and chain not in chains[:earlier]:
                chain.drop(chain.fault)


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
        kinds = dict.fromkeys((each or "regularizer").partition("(")[0] for each in prior.values())
        prior = " or ".join(kinds) + ", by variable"
    text = (
        f"Sampling {len(chains)} chains of {settings['epochs']} epochs, in batches of "
        f"{settings['batch_size']}, at temperature {settings['temperature']:g}, and keeping "
        f"{draws} draws of each. Prior: {prior or 'the regularizers'}."
    )
    if standardized := settings.get("standardized"):
        text += f" Standardised inside: {' and '.join(standardized)}."
    return text


def _check_for_workers(batch_size: int | None, max_seconds: float | None) -> None:
    if max_seconds is not None:
        rule = "None on several workers, which must all take the same steps; give `epochs`"
        raise ValueError(checks.message("max_seconds", rule, max_seconds))
    if batch_size and replicas.even_size(batch_size) != batch_size:
        rule = f"a multiple of the {replicas.even_size(1)} devices that split each batch"
        raise ValueError(checks.message("batch_size", rule, batch_size))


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
