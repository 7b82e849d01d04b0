"""The verdict on a finished posterior: the closing line of `sample`, and its baselines.

`diagnostics.summary` compares with the same baselines. The advice names only the settings that
`sample` and the scikit-learn estimators have in common, and `max_seconds` if it set the length.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from tfp_bdl._chain import has_stopped_early
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._keras import datasets
from tfp_bdl._posterior import (
    BATCH_SIZE,
    FEWEST_DRAWS,
    LARGEST_R_HAT,
    HeadDraws,
    Posterior,
    chain_labels,
    constant_losses,
    draws_of,
    example_losses,
    median_of_finite,
    optimized_starts,
    read_draws,
    scalar_columns,
    split_r_hat,
)
from tfp_bdl._store import Chain
from tfp_bdl.likelihoods import Scorer

_MOST_OUTPUTS = 2**24  # The most numbers that the closing line predicts.
_FEWEST_ROWS, MOST_ROWS_IN_CLOSING = 256, 2048  # Of validation data, if it has so many.
_FALSE_ALARMS = 1e-3
_LEAST_EXCESS = 0.01  # In nats for each example.


class Comparison(NamedTuple):
    """The posterior's NLL beside that of a baseline, on the same examples.

    Attributes:
        baseline: `"start"` or `"constant"`.
        is_worse: Whether the posterior loses by more than chance, and by enough to matter.
    """

    baseline: str
    nll: float
    baseline_nll: float
    is_worse: bool

    def describe(self, rows: str) -> str:
        rival = "its own optimised start" if self.baseline == "start" else "a constant"
        return (
            f"The posterior predicts {rows} worse than {rival} does: its NLL is {self.nll:.3f}, "
            f"against {self.baseline_nll:.3f}."
        )


def length_setting(chain: Chain) -> str:
    """The argument of `sample` that would make this chain longer."""
    return "`max_seconds`" if chain.settings.get("is_by_budget") else "`epochs`"


def advice_on_baselines(chain: Chain) -> dict[str, str]:
    """By baseline, what to change if a posterior of `sample` loses to it."""
    return {
        "start": f"Lower `temperature`, or raise {length_setting(chain)}.",
        "constant": (
            "Check that the model can learn these targets by plain training. If it can, raise "
            f"{length_setting(chain)}, lower `temperature`, or choose another `prior`."
        ),
    }


def compare_with_baselines(
    posterior: Posterior,
    heads: Sequence[HeadDraws],
    read: Callable[[Posterior], Sequence[HeadDraws]] | None,
) -> list[Comparison]:
    """Compares `heads`, which have their targets, with each baseline that there is.

    `read` gives another posterior's heads on the same examples. Give None for training examples,
    which an overfitted start predicts better than the right posterior does.
    """
    scorers, baselines = _scorers(heads), {}
    constants = [each for each in map(constant_losses, scorers) if each is not None]
    if len(constants) == len(scorers):
        baselines["constant"] = np.sum(constants, axis=0)
    if read is not None and (starts := optimized_starts(draws_of(posterior))):
        baselines["start"] = _losses(_scorers(read(Posterior(starts, posterior.likelihood))))
    losses = _losses(scorers)
    counts = arrays.example_weights([each.sample_weight for each in scorers])
    counts = np.ones_like(losses) if counts is None else counts
    if np.count_nonzero(counts) < 2:
        return []
    return [_compare(name, losses, theirs, counts) for name, theirs in baselines.items()]


def closing_line(posterior: Posterior, some: Rows, held_out: Rows | None) -> str:
    """Says whether the chains agree, and whether the posterior is worse than a baseline.

    It looks at part of `held_out` or, without that, at `some` of the training examples.
    """
    most = _most_rows(posterior, some)
    batches = _spread_over(some if held_out is None else held_out, most)

    def read(each: Posterior) -> list[HeadDraws]:
        return read_draws(each, iter(batches), batch_size=BATCH_SIZE, targets=True, verbose=0).heads

    heads = read(posterior)
    lines = [_describe_agreement(posterior, heads)]
    comparisons = compare_with_baselines(posterior, heads, None if held_out is None else read)
    if worse := next((each for each in comparisons if each.is_worse), None):
        rows = "its training data" if held_out is None else "the validation data"
        advice = advice_on_baselines(draws_of(posterior).chains[0])[worse.baseline]
        lines.append(f"{worse.describe(rows)} {advice}")
    return "\n".join(lines)


def _describe_agreement(posterior: Posterior, heads: list[HeadDraws]) -> str:
    chains = chain_labels(posterior)
    if has_stopped_early(draws_of(posterior).chains[0].settings):
        return (
            "Networks that stop early predicted best, so this posterior is an ensemble of them. "
            "Give `temperature=1` for a Bayesian one, which takes longer and has a wider spread."
        )
    if len(chains) < 2 or min(map(len, chains)) < FEWEST_DRAWS:
        return "There are too few chains or draws to tell whether the chains agree."
    r_hat = median_of_finite(split_r_hat(scalar_columns(heads), chains))
    if r_hat <= LARGEST_R_HAT:
        return f"The {len(chains)} chains agree: the median R-hat of a prediction is {r_hat:.2f}."
    return (
        f"The {len(chains)} chains do not agree: the median R-hat of a prediction is {r_hat:.2f}. "
        "Each saw part of the posterior, as is usual for a network; more chains would see more."
    )


def _most_rows(posterior: Posterior, some: Rows) -> int:
    """Each draw runs on each row, so the rows are few beside those of an epoch."""
    num_data = draws_of(posterior).chains[0].settings["num_data"]
    rows = int(np.clip(num_data // 4, _FEWEST_ROWS, MOST_ROWS_IN_CLOSING))
    if streams.is_joined(some):
        return rows
    one = posterior[0].predict_draws(arrays.take(some.x, slice(1)), verbose=0)
    outputs = len(posterior) * sum(head.size for head in arrays.leaves(one))
    return max(min(rows, _MOST_OUTPUTS // outputs), 1)


def _spread_over(data: Rows, most: int) -> list[tuple[object, ...]]:
    """Batches of about `most` examples from all over the data, which may be sorted."""
    if not arrays.is_stream(data.x):
        if streams.is_joined(data):
            return [tuple(data)]
        rows = streams.as_rows(*data)
        chosen = np.random.default_rng(0).permutation(streams.count_examples(rows))[:most]
        starts = range(0, len(chosen), BATCH_SIZE)
        return [tuple(arrays.take(rows, chosen[i : i + BATCH_SIZE])) for i in starts]
    with datasets.keeping_position(data.x):
        total = sum(map(streams.count_examples, streams.weighted(*data, BATCH_SIZE)))
        stride, kept = math.ceil(total / most), []
        for index, batch in enumerate(streams.weighted(*data, BATCH_SIZE)):
            if streams.is_joined(batch):  # It cannot be split.
                kept += [batch] if index % stride == 0 else []
            elif index % stride < streams.count_examples(batch):
                kept.append(arrays.copy(arrays.take(batch, slice(index % stride, None, stride))))
    # Outputs can be joined only if they have one shape, as the targets then have.
    shapes = [[each.shape[1:] for each in arrays.leaves(batch.y)] for batch in kept]
    return [tuple(batch) for batch, own in zip(kept, shapes, strict=True) if own == shapes[0]]


def _scorers(heads: Sequence[HeadDraws]) -> list[Scorer]:
    return [Scorer(h.prediction, h.y, h.sample_weight) for h in heads if h.prediction is not None]


def _losses(scorers: Sequence[Scorer]) -> np.ndarray:
    return np.sum(list(map(example_losses, scorers)), axis=0)


def _compare(name: str, ours: np.ndarray, theirs: np.ndarray, counts: np.ndarray) -> Comparison:
    """A paired t-test. The losses of each example are multiplied by its count."""
    size, total = np.count_nonzero(counts), counts.sum()
    with np.errstate(invalid="ignore"):  # A loss may be infinite.
        excess = (ours - theirs).sum() / total
        error = np.linalg.norm(ours - theirs - excess * counts) / total * (size / (size - 1)) ** 0.5
    by_chance = stats.t.isf(_FALSE_ALARMS, size - 1) * error
    is_worse = excess == np.inf or excess > max(by_chance, _LEAST_EXCESS)
    return Comparison(name, float(ours.sum() / total), float(theirs.sum() / total), bool(is_worse))
