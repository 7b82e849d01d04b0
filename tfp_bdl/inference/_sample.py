"""From a model and data to a posterior, in one call."""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal

import keras

from tfp_bdl import priors
from tfp_bdl._backend import Workers, ordering
from tfp_bdl._base import checks
from tfp_bdl._base.progress import check_verbose
from tfp_bdl._base.types import Inputs, Nest, PathLike, Targets, Verbose
from tfp_bdl._storage import files
from tfp_bdl.callbacks import SampleCollector
from tfp_bdl.inference import _data, _outcome
from tfp_bdl.inference._directory import Directory
from tfp_bdl.inference._job import Job
from tfp_bdl.inference._models import ModelSource
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.posterior import Posterior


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
    data = _data.read(x, y, sample_weight, num_data)
    held_out = _data.held_out(validation_data, data.columns)
    workers = Workers(model if isinstance(model, keras.Model) else None)
    with ordering.unmoved(x), _opened(directory, workers) as place:
        earlier = place.chosen if place else {}
        seed = workers.on_chief(lambda: checks.seed(earlier.get("seed") if seed is None else seed))
        job = Job.prepare(model, data, held_out, place, seed=seed, **options)
        if job.tunes_temperature:
            job = job.at(job.best_temperature(verbose))
        running = job.start(place)
        if verbose:
            print(_outcome.plan(running))
        with _outcome.keeping_draws(running):
            job.run(running, callbacks, verbose)
        _outcome.give_up_strays(running, job.first_loss)
    posterior = job.posterior_of(_outcome.sound(running))
    if verbose:
        with _outcome.keeping_draws(running):
            print(_outcome.agreement(posterior, data.some.x))
    return posterior


def _opened(
    directory: PathLike | None, workers: Workers
) -> contextlib.AbstractContextManager[Directory | None]:
    if directory is None:
        return contextlib.nullcontext()
    if workers.are_several:
        rule = "None on several workers; use `fit` with a collector and `BackupAndRestore` there"
        raise ValueError(checks.message("directory", rule, directory))
    return contextlib.closing(Directory(files.local_path("directory", directory)))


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
