"""Where a collector's samples go. Memory, a store and another worker's store are alike to it."""

import abc
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import keras
import numpy as np

from tfp_bdl._data.frames import check_order
from tfp_bdl._model import identity, outline
from tfp_bdl._model.blueprint import Blueprint
from tfp_bdl.callbacks._collector import records
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.optimizers._sampling import sampling_of
from tfp_bdl.posterior._sources.snapshot import in_memory
from tfp_bdl.posterior._sources.source import Chain, Draw, Record, Values
from tfp_bdl.posterior._store import architecture

# Some of a model's weights, by their position in `model.weights`.
Variables = dict[int, keras.Variable | np.ndarray]
# Gives the BatchNorm statistics that go with the model's present weights.
Measure = Callable[[], Values]


@dataclasses.dataclass(frozen=True)
class Start:
    """What a sink needs to tell whether a `fit` continues the chain that it holds.

    Attributes:
        identity: What tells the chain from others, as JSON.
        step: How many steps the optimizer has taken already.
        likelihood: What the samples are to predict with.
        fingerprint: A hash of the weights and settings at this step, if the fit is backed up.
        has_ended: Whether the fit is over, also if it raised; None if that cannot be told.
        describe: Gives the chain's `settings`, some of which only the first batch shows.
        unchecked: The part of the run's identity that no backup of ours has compared.
    """

    identity: dict[str, Any]
    step: int
    likelihood: Likelihoods
    fingerprint: str | None
    has_ended: Callable[[], bool] | None
    describe: Callable[[], dict[str, Any]]
    unchecked: dict[str, Any]


class Sink(abc.ABC):
    """Holds the samples of one chain, over any number of fits.

    Attributes:
        first_step: The step at which the chain's collection began.
    """

    first_step = 0

    @property
    @abc.abstractmethod
    def steps(self) -> Collection[int]:
        """Those of the samples that it holds."""

    @abc.abstractmethod
    def open(self, model: keras.Model, start: Start) -> None:
        """Starts or resumes a chain, and refuses to mix it with another."""

    @abc.abstractmethod
    def add(self, model: keras.Model, step: int, record: Record, measure: Measure) -> bool:
        """Takes a sample of the model's weights, unless they are not finite."""

    @abc.abstractmethod
    def remove(self, step: int) -> None: ...

    @abc.abstractmethod
    def draws(self) -> list[Draw]:
        """In the order of their steps."""

    def close(self) -> None:  # noqa: B027
        """The fit has ended."""


class SnapshotSink(Sink):
    """Keeps each sample as a draw. A subclass says where."""

    def __init__(self) -> None:
        self._draws: dict[int, Draw] = {}
        self._chain: Chain | None = None
        self._describe: Callable[[], dict[str, Any]] = dict
        self._is_backed_up = False

    @property
    def steps(self) -> Collection[int]:
        return self._draws.keys()

    def add(self, model: keras.Model, step: int, record: Record, measure: Measure) -> bool:
        chain = self._chain or self._new_chain(model)
        weights = chain.changed(model)  # Variables, so that a store can copy one at a time.
        if not all(np.isfinite(weight.numpy()).all() for weight in weights.values()):
            return False
        if step not in self._draws:
            self._draws[step] = self._keep(chain, step, record, weights | measure())
            self._chain = chain
        elif not _are_close(weights, self._draws[step]):
            # A resumed run repeats the steps since its backup, whose samples are already held.
            self._on_other_path(step)
        return True

    def remove(self, step: int) -> None:
        del self._draws[step]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_describe": dict}  # It is bound to a fit, and so to its data.

    def draws(self) -> list[Draw]:
        return [draw for _, draw in sorted(self._draws.items())]

    @abc.abstractmethod
    def _keep(self, chain: Chain, step: int, record: Record, weights: Variables) -> Draw: ...

    def _new_chain(self, model: keras.Model) -> Chain:
        priors = records.priors_of(model, sampling_of(model.optimizer).priors())
        return Chain.starting_at(model, priors, self._describe())

    def _on_other_path(self, step: int) -> None:
        """Called when a replayed step gives other weights than the sample held for it.

        A GPU's rounding does that. A backed-up run is known to have the same model, data and
        settings, so the sample that is held is of the same posterior, and stands.
        """
        if not self._is_backed_up:
            raise ValueError(
                f"The collector holds another sample of step {step}, so this run has gone back to "
                "an earlier state, and has other data or settings, or another order of batches. "
                "Give it a collector and a `directory` of its own."
            )


class MemorySink(SnapshotSink):
    _identity: dict[str, Any] | None = None

    def open(self, model: keras.Model, start: Start) -> None:
        if self._chain is None:
            self.first_step = start.step
        elif start.identity != self._identity or start.step <= self.first_step:
            raise ValueError(
                "This collector holds the samples of another run. Make a new collector, and "
                "pool the results with `Posterior.merge`."
            )
        elif change := change_of_target(self._target, self._chain.settings, model, start):
            raise ValueError(
                f"This collector holds samples of another posterior: {change}. Make a new one."
            )
        self._identity, self._describe = start.identity, start.describe
        self._target: dict[str, Any] = _target_of(model, start)

    def _keep(self, chain: Chain, step: int, record: Record, weights: Variables) -> Draw:
        values = {i: w if isinstance(w, np.ndarray) else w.numpy() for i, w in weights.items()}
        return in_memory(chain, record, values)


def change_of_target(
    old: identity.Identity, settings: dict[str, Any], model: keras.Model, start: Start
) -> str | None:
    """How a fit differs from the one that had this identity and these settings."""
    check_order(start.describe().get("columns", {}), settings.get("columns", {}))
    return identity.change_between(old, _target_of(model, start))


def _target_of(model: keras.Model, start: Start) -> dict[str, Any]:
    likelihood = outline.cleaned(architecture.serialize(start.likelihood))
    return {"likelihood": likelihood, "model": Blueprint.of(model).identity()} | start.unchecked


def _are_close(weights: Variables, draw: Draw) -> bool:
    """In what is trained. A draw's statistics are not the model's moving averages."""
    held = draw.read()
    trained = {i: w for i, w in weights.items() if i in held and getattr(w, "trainable", False)}
    return all(np.allclose(np.array(w), held[i], 1e-3, 1e-5) for i, w in trained.items())
