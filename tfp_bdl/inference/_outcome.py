"""What `sample` makes of its chains: which count, and what it tells the user."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tfp_bdl._base.types import Nest
from tfp_bdl._base.warning import warn
from tfp_bdl._data import arrays, streams
from tfp_bdl.inference._chain import RunningChain
from tfp_bdl.posterior import Posterior, _agreement, _per_draw

_HARMLESS_EXCESS_LOSS = 0.5  # Nats an example.
_STOPPERS = "Ctrl-C, a callback such as `EarlyStopping`, or the end of a generator does that."
_ADVICE = "Look for extreme features or targets, or choose a narrower `prior`."
_MOST_OUTPUTS = 2**24  # Of all the draws, to tell whether the chains agree.


@contextlib.contextmanager
def keeping_draws(chains: Sequence[RunningChain]) -> Iterator[None]:
    """Neither Ctrl-C, nor an error after the last step, costs the draws that have been taken."""
    try:
        yield
    except KeyboardInterrupt:
        if not _with_draws(chains):
            raise
    except Exception as error:
        if not (_with_draws(chains) and all(chain.has_ended for chain in chains)):
            raise
        warn(f"The posterior is whole, but after the last step there was an error: {error!r}")


def give_up_strays(chains: Sequence[RunningChain], first_loss: float) -> None:
    """A chain can blow up and stay finite. Its draws would then spoil the others'."""
    kept = _with_draws(chains)
    losses = [float(np.median(chain.losses)) for chain in kept]
    for chain, loss in zip(kept, losses, strict=True):
        # On few examples, or with many outputs to each, sound chains differ by more.
        by_chance = 20 / chain.recipe.num_data
        allowed = max(_HARMLESS_EXCESS_LOSS + by_chance, (first_loss - min(losses)) / 2)
        if loss > min(losses) + allowed:
            chain.give_up(f"its loss stayed at {loss:.3g}, where another's was {min(losses):.3g}")


def sound(chains: Sequence[RunningChain]) -> list[RunningChain]:
    """The chains that have draws. It warns of any that did not finish, and raises if none has."""
    diverged = [f"Chain {i} diverged: {c.fault}." for i, c in enumerate(chains) if c.fault]
    stopped = [
        f"Chain {i} was stopped at step {chain.step} of {chain.recipe.steps}."
        for i, chain in enumerate(chains)
        if not chain.has_ended
    ]
    kept = _with_draws(chains)
    problems = " ".join(
        [*diverged, *[_ADVICE] * bool(diverged), *stopped, *[_STOPPERS] * bool(stopped)]
    )
    if not kept:
        raise (FloatingPointError if diverged else RuntimeError)(f"No chain has a draw. {problems}")
    if problems:
        count = sum(len(chain.draws) for chain in kept)
        warn(f"{problems} It returns {count} draws, of {len(kept)} of the {len(chains)} chains.")
    return kept


def plan(chains: Sequence[RunningChain]) -> str:
    settings, draws = chains[0].chain.settings, len(chains[0].recipe.draw_steps)
    prior, standardized = settings["prior"], settings.get("standardized", [])
    if isinstance(prior, dict):
        kinds = dict.fromkeys(re.sub("<array .*?>", "...", str(each)) for each in prior.values())
        prior = ", ".join(kinds) + ", by variable"
    return (
        f"Sampling {len(chains)} chains of {settings['epochs']} epochs, in batches of "
        f"{settings['batch_size']}, at temperature {settings['temperature']:g}, and keeping "
        f"{draws} draws of each. Prior: {prior}."
        + f" Standardised inside: {' and '.join(standardized)}."
        * bool(standardized)
    )


def agreement(posterior: Posterior, x: Nest) -> str:
    """Whether the chains predict alike on the inputs `x`."""
    chains = _per_draw.chains(posterior)
    if len(chains) < 2 or min(map(len, chains)) < _agreement.FEWEST_DRAWS:
        return "There are too few chains or draws to tell whether the chains agree."
    if streams.is_joined(streams.Rows(x)):
        x = iter([(x,)])  # Only a dataset's batch stays whole.
    else:
        one = posterior[0].predict_draws(arrays.take(x, slice(1)), verbose=0)
        outputs = len(posterior) * sum(head.size for head in arrays.leaves(one))
        x = arrays.take(x, slice(max(_MOST_OUTPUTS // outputs, 1)))
    heads = _per_draw.read(posterior, x, batch_size=_per_draw.BATCH_SIZE, verbose=0).heads
    r_hat = _agreement.median(_agreement.split_r_hat(_agreement.columns(heads), chains))
    if r_hat <= _agreement.LARGEST_R_HAT:
        return f"The {len(chains)} chains agree: the median R-hat of a prediction is {r_hat:.2f}."
    return (
        f"The {len(chains)} chains do not agree: the median R-hat of a prediction is {r_hat:.2f}. "
        "Each saw part of the posterior, as is usual for a network; more chains would see more."
    )


def _with_draws(chains: Sequence[RunningChain]) -> list[RunningChain]:
    return [chain for chain in chains if chain.draws and not chain.fault]
