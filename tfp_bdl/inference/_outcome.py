"""What `sample` makes of its chains: which count, and what it tells the user."""

import re
from collections.abc import Sequence

import numpy as np

from tfp_bdl._base.types import Nest
from tfp_bdl._base.warning import warn
from tfp_bdl.inference._chain import RunningChain
from tfp_bdl.posterior import Posterior, _agreement, _per_draw

_HARMLESS_EXCESS_LOSS = 0.5  # Nats an example.
_STOPPERS = "Ctrl-C, a callback such as `EarlyStopping`, or the end of a generator does that."
_ADVICE = "Standardise the features and real targets, or choose a narrower `prior`."


def give_up_strays(chains: Sequence[RunningChain], first_loss: float) -> None:
    """A chain can blow up and stay finite. Its draws would then spoil the others'."""
    finished = [chain for chain in chains if chain.is_finished]
    losses = [float(np.median(chain.losses)) for chain in finished]
    for chain, loss in zip(finished, losses, strict=True):
        # On few examples, or with many outputs to each, sound chains differ by more.
        by_chance = 20 / chain.recipe.num_data
        allowed = max(_HARMLESS_EXCESS_LOSS + by_chance, (first_loss - min(losses)) / 2)
        if loss > min(losses) + allowed:
            chain.give_up(f"its loss stayed at {loss:.3g}, where another's was {min(losses):.3g}")


def sound(chains: Sequence[RunningChain]) -> list[RunningChain]:
    """The chains that finished. It warns of the others, and raises if there is none."""
    diverged = [f"Chain {i} diverged: {c.fault}." for i, c in enumerate(chains) if c.fault]
    stopped = [
        f"Chain {i} was stopped at step {chain.step} of {chain.recipe.steps}."
        for i, chain in enumerate(chains)
        if not chain.has_ended
    ]
    finished = [chain for chain in chains if chain.is_finished]
    problems = " ".join(
        [*diverged, *[_ADVICE] * bool(diverged), *stopped, *[_STOPPERS] * bool(stopped)]
    )
    if not finished:
        raise (FloatingPointError if diverged else RuntimeError)(f"No chain finished. {problems}")
    if problems:
        warn(f"{problems} The posterior holds {len(finished)} of the {len(chains)} chains.")
    return finished


def plan(chains: Sequence[RunningChain]) -> str:
    settings, draws = chains[0].chain.settings, len(chains[0].recipe.draw_steps)
    prior = settings["prior"]
    if isinstance(prior, dict):
        kinds = dict.fromkeys(re.sub("<array .*?>", "...", str(each)) for each in prior.values())
        prior = ", ".join(kinds) + ", by variable"
    return (
        f"Sampling {len(chains)} chains of {settings['epochs']} epochs, in batches of "
        f"{settings['batch_size']}, at temperature {settings['temperature']:g}, and keeping "
        f"{draws} draws of each. Prior: {prior}."
    )


def agreement(posterior: Posterior, x: Nest) -> str:
    """Whether the chains predict alike on the inputs `x`."""
    chains = _per_draw.chains(posterior)
    if len(chains) < 2 or min(map(len, chains)) < _agreement.FEWEST_DRAWS:
        return "There are too few chains or draws to tell whether the chains agree."
    heads = _per_draw.read(posterior, x, batch_size=_per_draw.BATCH_SIZE, verbose=0).heads
    r_hat = _agreement.median(_agreement.split_r_hat(_agreement.columns(heads), chains))
    if r_hat <= _agreement.LARGEST_R_HAT:
        return f"The {len(chains)} chains agree: the median R-hat of a prediction is {r_hat:.2f}."
    return (
        f"The {len(chains)} chains do not agree: the median R-hat of a prediction is {r_hat:.2f}. "
        "Each saw part of the posterior, as is usual for a network; more chains would see more."
    )
