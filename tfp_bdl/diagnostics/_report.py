"""What `summary` reports, and the thresholds at which a measurement becomes a finding."""

import dataclasses
import textwrap
from collections.abc import Iterator, Mapping

from scipy import stats

from tfp_bdl._posterior import LARGEST_R_HAT
from tfp_bdl.diagnostics._temperatures import Reading

_WIDTH = 88

_TOLERANCE = 1.3  # On the posterior's variance; 14% on its standard deviation.
FEWEST_TO_JUDGE = 12  # With fewer cycles or draws, a slow chain looks like a sound one.
_FALSE_ALARMS = 1e-3  # The chance that a test reports a fault in a sound run.
_FEWEST_PARAMETERS = 0.1  # The predictions' variance, in units of what one free weight gives.
_LEAST_SHARE_OF_SPREAD = 0.05
_FEWEST_EFFECTIVE_DRAWS = 10
_ALIGNED = 0.5  # Above this mean cosine, gradients or moves count as pointing one way.
_FROZEN_WITHIN_CYCLES = 0.98  # The share of the variance that lies between cycles.

_STEP = "`learning_rate` (a schedule's `peak`, or `AutoSGHMC`'s `tolerance`)"
_LOWER_THE_STEP = f"Lower {_STEP} about {{factor}} times, or use larger batches."
_LENGTHEN_SAMPLING = (
    "Let it sample for longer before collecting: raise `burn_in`, lengthen the cycles, or lower "
    "`exploration`."
)
_IF_STILL_TRAINING = (
    " If the loss was still falling when the first samples were taken, standardise the data, and "
    "raise `burn_in` or lengthen the cycles instead."
)
_MOVE_FURTHER = f"Run for longer, and raise {_STEP} as far as it can go before the chain is hot."


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that looks wrong.

    Attributes:
        kind: One of the following. More kinds may be added.

            - `"num_data"`: `num_data` is not the number of training examples.
            - `"scale"`: the features or targets are far from unit scale.
            - `"hot"` or `"cold"`: the measured temperature is above or below the one asked for.
            - `"stuck"`: the draws hardly differ.
            - `"slow"`: the draws are worth few independent ones, or the chain is still drifting.
            - `"disagreement"`: the chains predict differently.
            - `"seed"`: two chains had the same noise.
        problem: What was seen.
        advice: What to change.
    """

    kind: str
    problem: str
    advice: str


@dataclasses.dataclass(frozen=True)
class Summary:
    """The result of `summary`. Print it to read the report.

    Attributes:
        findings: What looks wrong, the likeliest cause first.
        statistics: Those that could be measured among `draws`, `chains`, `cycles`,
            `temperature`, `kinetic_temperature`, `configurational_temperature`, `r_hat`,
            `effective_sample_size` and `between_cycles`. R-hat and the sample size are medians over
            the predictions.
        unchecked: What could not be checked, and why.
    """

    findings: tuple[Finding, ...]
    statistics: Mapping[str, float]
    unchecked: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing looks wrong. That does not prove that the posterior is right."""
        return not self.findings

    def __repr__(self) -> str:
        rows = (f"{name:<28}{_number(value):>8}" for name, value in self.statistics.items())
        sections = ["\n".join(rows)]
        if self.findings:
            lines = ["What looks wrong:"]
            for finding in self.findings:
                lines += [_item(f"{finding.kind}: {finding.problem}"), _item(finding.advice, "  ")]
            sections.append("\n".join(lines))
        elif self.unchecked:
            sections.append("Nothing looks wrong in what could be checked.")
        else:
            sections.append("Nothing looks wrong.")
        if self.unchecked:
            sections.append("\n".join(["Not checked:", *map(_item, self.unchecked)]))
        return "\n\n".join(sections)


def check_num_data(num_data: int, fewest: int, most: int, source: str) -> Iterator[Finding]:
    if not fewest / _TOLERANCE <= num_data <= most * _TOLERANCE:
        count = f"{most}" if fewest == most else f"about {(fewest + most) // 2}"
        yield Finding(
            "num_data",
            f"`num_data` was {num_data}, but {source} has {count} examples. So the posterior is "
            f"too {'wide' if num_data < fewest else 'narrow'}.",
            "Set `num_data` to the number of training examples. To sharpen or widen the posterior "
            "on purpose, use `temperature` or `kl_weight`.",
        )


def check_velocity(readings: Mapping[str, Reading]) -> Iterator[Finding]:
    verdicts = {path: _verdict(reading, len(readings)) for path, reading in readings.items()}
    for kind, pick in (("hot", max), ("cold", min)):
        ratios = {path: _ratio(readings[path]) for path in readings if verdicts[path] == kind}
        if not ratios:
            continue
        worst = pick(ratios, key=ratios.__getitem__)
        problem = (
            f"{len(ratios)} of {len(readings)} variables are too {kind}: the kinetic temperature "
            f"of {worst!r} is {ratios[worst]:.3g} times the one asked for."
        )
        yield Finding(
            kind, problem, _advice_to_cool(ratios[worst]) if kind == "hot" else _LENGTHEN_SAMPLING
        )


def check_gradients(reading: Reading, alignment: float) -> Iterator[Finding]:
    """A chain that is too hot has large gradients, and so has one that is still descending."""
    kind = _verdict(reading, 1)
    if kind is None:
        return
    problem = f"The configurational temperature is {_ratio(reading):.3g} times the one asked for."
    if kind == "cold":
        yield Finding(kind, problem, _LENGTHEN_SAMPLING)
    elif alignment > _ALIGNED:
        problem += " The gradients point one way, so the chain was still on its way down."
        yield Finding("slow", problem, _MOVE_FURTHER + _IF_STILL_TRAINING)
    else:
        yield Finding(kind, problem, _advice_to_cool(_ratio(reading)) + _IF_STILL_TRAINING)


def check_drift(between_cycles: float, drift_cosine: float) -> Iterator[Finding]:
    if between_cycles > _FROZEN_WITHIN_CYCLES and drift_cosine > _ALIGNED:
        problem = (
            "Each cycle moves the predictions the way the last did: the model is still training."
        )
        yield Finding("slow", problem, _MOVE_FURTHER + _IF_STILL_TRAINING)


def check_spread(parameters: float, share: float) -> Iterator[Finding]:
    """The draws' variance, relative to one free weight's and to the widest chain's; or NaN."""
    if parameters == 0 or share == 0:
        problem = "Every draw makes the same predictions."
    elif parameters < _FEWEST_PARAMETERS:
        problem = (
            f"The predictions vary over draws by {parameters:.2g} of what a single free weight "
            "would give."
        )
    elif share < _LEAST_SHARE_OF_SPREAD:
        problem = f"The predictions have {share:.2g} of the variance that another chain's have."
    else:
        return
    rejections = " A Metropolis-Hastings chain that rejects every move needs smaller steps."
    yield Finding("stuck", problem, _MOVE_FURTHER + (rejections if share == 0 else ""))


def check_sample_size(size: float, draws: int, most_independent: int) -> Iterator[Finding]:
    """At best `most_independent` of the draws are independent: one per cycle, or else all."""
    least_size = min(_FEWEST_EFFECTIVE_DRAWS, most_independent / 3)
    if most_independent >= FEWEST_TO_JUDGE and size < least_size:
        yield Finding(
            "slow",
            f"The {draws} draws are worth about {size:.0f} independent ones: the chain is stuck, "
            "or still drifting.",
            _MOVE_FURTHER + _IF_STILL_TRAINING,
        )


def check_r_hat(r_hat: float, sizes: list[float]) -> Iterator[Finding]:
    """`sizes` is how many independent draws each chain has by itself."""
    groups, length = 2 * len(sizes), max(min(sizes) / 2, 2)
    by_chance = 1 + (stats.f.isf(_FALSE_ALARMS, groups - 1, groups * (length - 1)) - 1) / length
    if r_hat > max(LARGEST_R_HAT, by_chance**0.5):
        yield Finding(
            "disagreement",
            f"The chains predict differently: the median R-hat is {r_hat:.2f}. Each has seen only "
            "part of the posterior.",
            "Keep them merged, and add chains or cycles. Check that they had the same data and "
            "settings.",
        )


def _ratio(reading: Reading) -> float:
    return reading.measured / reading.asked


def _verdict(reading: Reading, num_tests: int) -> str | None:
    """`"hot"` or `"cold"` if the error exceeds the tolerance by more than chance allows."""
    if not reading.asked:
        return None
    freedom, risk = reading.degrees_of_freedom, _FALSE_ALARMS / num_tests
    if _ratio(reading) > _TOLERANCE * stats.chi2.isf(risk, freedom) / freedom:
        return "hot"
    return (
        "cold" if _ratio(reading) * _TOLERANCE < stats.chi2.ppf(risk, freedom) / freedom else None
    )


def _advice_to_cool(ratio: float) -> str:
    # The excess temperature, `ratio - 1`, is about proportional to the step. Aim for one of 0.2.
    return _LOWER_THE_STEP.format(factor=int(float(f"{min(max(5 * (ratio - 1), 2), 100):.1g}")))


def _number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _item(text: str, bullet: str = "- ") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=bullet, subsequent_indent="  ")
