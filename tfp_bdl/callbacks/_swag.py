"""The callback that fits a Gaussian to an optimizer's iterates."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import positions_of
from tfp_bdl._base import Inputs, Logs, Progress, Verbose, checks, warn
from tfp_bdl._chain import changed_weights, new_chain
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._model import (
    BatchNormRefresher,
    ModelFunction,
    batch_norm_inputs,
    batch_norm_layers,
    read_compiled_loss,
)
from tfp_bdl._posterior import Posterior, by_position, gaussian_draws
from tfp_bdl._store import Chain, Draw
from tfp_bdl.callbacks._backup import BackedUp, BackupAndRestore
from tfp_bdl.callbacks._run import NEEDS_INPUTS, Paced, Pacer, Run
from tfp_bdl.likelihoods import Likelihoods

_DEFAULT_DRAWS = 30


class SWAG(Paced, BackedUp):
    """Fits a Gaussian to the weights that any optimizer visits during `fit`.

    The weights at each chosen step are an *iterate*. The Gaussian's mean is the iterates' average.
    Its covariance is half their variance, plus half the covariance of the latest `rank` deviations
    from the running mean. The spread thus comes from the optimizer, so keep the learning rate
    constant, and as high as training allows.

    SWAG needs memory for `rank + 4` copies of the trainable weights. A later `fit` adds to the
    moments, and `BackupAndRestore` keeps them.

    Maddox et al. 2019, [A Simple Baseline for Bayesian Uncertainty in Deep
    Learning](https://arxiv.org/abs/1902.02476).

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> x = np.linspace(-1, 1, 160)[:, np.newaxis]
    >>> y = np.random.default_rng(0).normal(2 * x, 0.3)
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(keras.optimizers.SGD(0.05), bdl.likelihoods.Normal(0.3))
    >>> swag = bdl.callbacks.SWAG(burn_in=40, every=2)
    >>> history = model.fit(x, y, batch_size=8, epochs=4, callbacks=[swag], verbose=0)
    >>> posterior = swag.posterior()
    >>> posterior.settings["iterates"], round(posterior.predict([[1.0]]).mean().item())
    (20, 2)

    Args:
        burn_in: No iterate counts until the optimizer has taken more steps than this.
        every: The number of optimizer steps between iterates; with `steps_per_execution`, at most
            one a call. By default there is one an epoch, or four a cycle of `schedules.Cyclical`.
        rank: How many deviations to keep, at least 2.

    Raises:
        ValueError: From `fit`, if it holds the moments of other weights.
        FloatingPointError: From `fit`, if the weights are not finite. The moments are kept.
    """

    def __init__(self, *, burn_in: int = 0, every: int | None = None, rank: int = 20) -> None:
        super().__init__()
        self.burn_in = checks.integer("burn_in", burn_in, minimum=0)
        self.every = checks.optional_integer("every", every)
        self.rank = checks.integer("rank", rank, minimum=2)
        self._moments: Moments | None = None
        self._chain: Chain | None = None
        self._likelihood: Likelihoods = None
        self._source: keras.Model | None = None
        self._latest: int | None = None  # The step of the latest iterate.
        self._has_all_moments = True
        self._inputs: list[Rows] = []

    def posterior(
        self,
        num_draws: int = _DEFAULT_DRAWS,
        x: Inputs = None,
        *,
        likelihood: Likelihoods = None,
        batch_size: int = 256,
        seed: int | None = None,
        verbose: Verbose = "auto",
    ) -> Posterior:
        """Independent draws of the Gaussian as it is now.

        Args:
            num_draws: How many functions to draw.
            x: Training inputs, or a shuffled dataset of them, on which to measure BatchNorm's
                statistics for each draw, in a pass each. By default they are some of the data of
                `fit`, so only a generator or a hand-written loop needs them.
            likelihood: What to predict with: one, or a list or dict with one per head. By default
                it is read from the compiled loss.
            batch_size: Examples per pass of the model. A dataset keeps its own batches.
            seed: Sets the draws. More draws from one seed extend the fewer.
            verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.

        Returns:
            A posterior, which later training does not change.

        Raises:
            ValueError: If it has seen fewer than two iterates, or needs `x`.
        """
        num_draws, seed = checks.integer("num_draws", num_draws), checks.seed(seed)
        if not self._has_all_moments:
            raise ValueError(
                "After a restore only the chief worker has all the moments. Call `posterior` there."
            )
        if self._moments is None or self._chain is None or self._moments.count < 2:
            raise ValueError(
                "SWAG needs two iterates or more. Pass it to `fit` in `callbacks`, and train past "
                "`burn_in`; or lower `every`, which is an epoch by default."
            )
        moments, last = self._moments, self._chain
        means = {
            i: mean.astype(last.function.variables[i].dtype)
            for i, mean in by_position(moments.mean, moments.positions, last).items()
        }
        settings = last.settings | {"rank": len(moments.deviations), "iterates": moments.count}
        chain = Chain(last.function, last.shared | means, settings=settings)
        draws = gaussian_draws(chain, [moments], num_draws, seed)
        if batch_norm_layers(chain.function.model):
            draws = _with_own_statistics(draws, self._batches_for(x, batch_size, seed), verbose)
        return Posterior(draws, self._likelihood if likelihood is None else likelihood)

    def __repr__(self) -> str:
        settings = f"burn_in={self.burn_in}, every={self.every}, rank={self.rank}"
        iterates = self._moments.count if self._moments else 0
        return f"{type(self).__name__}({settings}, iterates={iterates})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings and the moments. `fit` gives it the rest again."""
        state = {k: v for k, v in vars(self).items() if k not in ("_run", "_plan", "_pace")}
        return state | {"_model": None, "_source": None, "_inputs": []}

    def on_train_begin(self, logs: Logs = None) -> None:
        self._run = Run.of(self)
        self._run.share_weights()
        self._pace, self._next_step = Pacer(self._run), 0
        self._step: int | None = None
        self._plan = self._run.plan(None, self.every, self.burn_in)
        if self._source not in (None, self.model) and self._moments is not None:
            raise ValueError("This callback holds the moments of another model. Make a new one.")
        if self._run.backup is not None and not isinstance(self._run.backup, BackupAndRestore):
            raise ValueError(
                "Keras's `BackupAndRestore` does not keep SWAG's moments, so a resumed run would "
                "lose them. Use `tfp_bdl.callbacks.BackupAndRestore`."
            )
        self._source, self._is_new_fit = self.model, True
        self._inputs = self._run.batch_norm_batches()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        priors.require_unconstrained(self.model.trainable_weights)
        self._step = self._pace.read()  # Only now has any backup been restored.
        self._plan = self._run.plan(None, self.every, self.burn_in)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._pace.begin_call(math.inf if self._plan.at_epoch_ends else self._next_step)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._pace.end_call() and not self._plan.at_epoch_ends:
            previous, self._step = self._step, self._pace.read()
            self._next_step = self._plan.next_after(self._step)
            start = self._step - 1 if previous is None else previous
            if self._plan.between(start, self._step).size:
                self._observe()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._catch_up()

    def on_train_end(self, logs: Logs = None) -> None:
        if self._moments is not None and self._is_new_fit:  # They were only restored.
            self._note_untrained_weights()
        del self._run, self._pace  # They refer to the training data.
        if self._moments is None or self._moments.count < 2:
            warn("Training ended before SWAG had seen two iterates.")

    def _batches_for(
        self, x: Inputs, batch_size: int, seed: int
    ) -> Callable[[int], Iterator[Rows]]:
        """For each draw, the inputs on which to measure BatchNorm's statistics."""
        assert self._chain is not None
        if x is not None:
            batches = _replayable(x, batch_size, self._chain.settings.get("columns"), seed)
            return lambda _: batches()
        if not self._inputs:
            raise ValueError(checks.message("x", NEEDS_INPUTS, x))
        # A share that does not depend on `num_draws`, so that more draws extend the fewer.
        size = self._chain.settings.get("batch_size") or streams.excerpt_length(self._inputs[0])
        trained_on = (self._latest or 0) * size / _DEFAULT_DRAWS
        return lambda i: batch_norm_inputs(self._inputs, trained_on=trained_on, seed=seed, step=i)

    def _catch_up(self) -> None:
        if self._plan.at_epoch_ends and self._plan.is_usable(self._run.sampling.step):
            self._observe()

    def _state(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        header: dict[str, Any] = {
            "settings": [self.burn_in, self.every, self.rank],
            "latest": self._latest,
        }
        if (moments := self._moments) is None:
            return header, []
        header |= {"positions": moments.positions, "count": moments.count}
        return header, [moments.mean, moments.squares, *moments.deviations]

    def _restore(self, header: dict[str, Any], values: list[np.ndarray] | None) -> None:
        if header["settings"] != [self.burn_in, self.every, self.rank]:
            raise FileExistsError(
                "`backup_dir` must be new, or this run's own, but its SWAG had the `burn_in`, "
                f"`every` and `rank` {header['settings']}."
            )
        self._latest, self._moments = header["latest"], None
        self._has_all_moments = values is not None or "count" not in header
        if values:
            mean, squares, *deviations = values
            self._moments = Moments(
                header["positions"], header["count"], mean, squares, (*deviations,)
            )

    def _observe(self) -> None:
        step, variables = self._run.sampling.step, self.model.trainable_weights
        if step == self._latest and not self._is_new_fit:
            return
        priors.require_unconstrained(variables)  # The first step may have built the model.
        positions = positions_of(variables, self.model.weights)
        moments = self._moments or Moments.empty(positions)
        iterate = np.concatenate([np.ravel(variable.numpy()) for variable in variables])
        if moments.positions != positions or moments.mean.size not in (1, iterate.size):
            raise ValueError("This callback holds the moments of other weights. Make a new one.")
        if not np.isfinite(iterate).all():
            raise FloatingPointError(
                f"The weights are not finite at step {step}: {self._run.sampling.advice}. The "
                f"{moments.count} iterates before are kept."
            )
        self._moments, self._latest = moments.including(iterate, self.rank), step
        self._note_untrained_weights()

    def _note_untrained_weights(self) -> None:
        """Notes the model, and the weights that change without training, such as BatchNorm's."""
        if self._is_new_fit or self._chain is None:
            settings = self._run.describe() | {"method": "SWAG"}
            self._chain = new_chain(ModelFunction(self.model), self.model.weights, settings)
            self._likelihood, self._is_new_fit = read_compiled_loss(self.model), False
        trained = set(positions_of(self.model.trainable_weights, self.model.weights))
        found = changed_weights(self._chain, self.model.weights)
        changed = {i: variable.numpy() for i, variable in found.items() if i not in trained}
        self._chain = dataclasses.replace(self._chain, shared=self._chain.shared | changed)


@dataclasses.dataclass(frozen=True)
class Moments:
    """The running moments of the weights, laid end to end, and the Gaussian that they define.

    An update makes new moments, so a posterior does not follow later training.

    Attributes:
        positions: The weights' positions in `model.weights`.
        squares: The sum of the squared distances from the mean.
        deviations: The latest iterates, each minus the running mean that included it.
    """

    positions: Sequence[int]
    count: int
    mean: np.ndarray
    squares: np.ndarray
    deviations: tuple[np.ndarray, ...] = ()

    @classmethod
    def empty(cls, positions: Sequence[int]) -> Self:
        return cls(positions, 0, np.zeros(()), np.zeros(()))

    def including(self, iterate: np.ndarray, rank: int) -> Self:
        """Welford's update. The mean square minus the squared mean would lose precision."""
        before = iterate.astype(np.float64) - self.mean
        mean = self.mean + before / (self.count + 1)
        after = iterate - mean
        deviations = (*self.deviations, after.astype(iterate.dtype))[-rank:]
        return type(self)(
            self.positions, self.count + 1, mean, self.squares + before * after, deviations
        )

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """A deviation from the mean. Half its covariance is diagonal, and half is low-rank."""
        total = np.sqrt(self.squares / self.count) * rng.standard_normal(self.mean.shape)
        factors = rng.standard_normal(len(self.deviations)) / np.sqrt(len(self.deviations) - 1)
        for factor, deviation in zip(factors.tolist(), self.deviations, strict=True):
            total += factor * deviation
        return total / np.sqrt(2)


def _with_own_statistics(
    draws: list[Draw], batches_for: Callable[[int], Iterator[Rows]], verbose: Verbose
) -> list[Draw]:
    """The draws, each with BatchNorm's statistics measured for its own weights."""
    refresher = BatchNormRefresher(draws[0].chain.function.model)
    progress, measured = Progress(verbose, len(draws), unit="draw"), []
    for index, draw in enumerate(draws):
        measured.append(draw.updated(refresher.statistics(draw.weights(), batches_for(index))))
        progress.advance()
    progress.finish()
    return measured


def _replayable(
    x: Inputs, batch_size: int, columns: Any, seed: int
) -> Callable[[], Iterator[Rows]]:
    """Arrays are shuffled, since a batch of one class would give unrepresentative statistics."""
    if not arrays.is_stream(x):
        x = streams.as_rows(x, None, None, columns).x
        x = arrays.take(x, np.random.default_rng(seed).permutation(arrays.count_examples(x=x)))
    return streams.replayable(x, None, None, batch_size, columns)
