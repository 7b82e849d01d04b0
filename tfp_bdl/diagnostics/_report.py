"""What `summary` reports, and the thresholds at which a measurement becomes a finding."""

import dataclasses
import textwrap
from collections.abc import Iterable, Iterator, Mapping

from scipy import stats

from tfp_bdl._inference import Comparison, advice_on_baselines, length_setting
from tfp_bdl._posterior import LARGEST_R_HAT, is_from_sample
from tfp_bdl._store import Draw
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

_CAN_IT_LEARN = "Check that the model can learn these targets by plain training."
_RUN_FOR_LONGER = "Run for longer, and {} as far as it can go before the chain is hot."


@dataclasses.dataclass(frozen=True)
class Advice:
    """What to change for each fault. It names only settings of the call that made the draws.

    Attributes:
        hot: It may hold `{factor}`, by which to shorten the steps.
        unfinished: For a chain that may still have been training when it was first sampled.
        frozen: Added to `slow` if the chain never moved.
        start: For a posterior that is worse than its optimised start.
        constant: For one that is worse than a constant.
    """

    hot: str = "Take steps about {factor} times shorter, or use larger batches."
    cold: str = "Let the chain sample for longer before the first draw."
    slow: str = _RUN_FOR_LONGER.format("lengthen the step")
    unfinished: str = "train for longer before the first draw"
    frozen: str = ""
    disagreement: str = "add runs. Check that they had the same data and settings"
    num_data: str = "Set `num_data` to the number of training examples."
    start: str = "Use the trained weights alone."
    constant: str = f"{_CAN_IT_LEARN} If it can, train for longer."

    def to_cool(self, ratio: float) -> str:
        # The excess temperature, `ratio - 1`, is about proportional to the step. Aim for 0.2.
        return self.hot.format(factor=int(float(f"{min(max(5 * (ratio - 1), 2), 100):.1g}")))

    def or_if_unfinished(self, advice: str) -> str:
        if not self.unfinished:
            return advice
        return (
            f"{advice} If the loss was still falling when the first samples were taken, "
            f"standardise the data, and {self.unfinished} instead."
        )


_FOR_SAMPLERS = Advice(
    num_data=f"{Advice.num_data} To sharpen or widen the posterior on purpose, use `temperature`.",
    constant=f"{_CAN_IT_LEARN} If it can, run for longer, or choose another `prior`.",
)
_BY_METHOD = {
    "AutoSGHMC": dataclasses.replace(
        _FOR_SAMPLERS,
        hot="Lower `tolerance` about {factor} times, or use larger batches.",
        cold="Let it sample for longer: raise `steps`, or lower `cycles` or `exploration`.",
        slow=_RUN_FOR_LONGER.format("raise `tolerance`"),
        unfinished="raise `steps` or lower `cycles`",
    ),
    "SGFS": dataclasses.replace(
        _FOR_SAMPLERS,
        hot="Raise `alpha`, or use larger batches.",
        cold="Let it sample for longer before collecting: raise `burn_in`.",
        slow=_RUN_FOR_LONGER.format("lower `alpha`"),
        unfinished="raise `burn_in`",
    ),
    "tfp.mcmc": Advice(
        frozen=" A Metropolis-Hastings chain that rejects every move needs smaller steps."
    ),
    "laplace": Advice(
        num_data="Give `laplace` all the training examples, and no others.",
        start="Give `laplace` some `validation_data`, or choose a narrower `prior`.",
        constant="Check the trained network alone. If it does well, choose a narrower `prior`.",
    ),
    "SWAG": Advice(constant=f"{_CAN_IT_LEARN} If it can, raise `burn_in`."),
    "variational": Advice(
        num_data=f"{Advice.num_data} To sharpen or widen the posterior on purpose, use `kl_weight`."
    ),
    **dict.fromkeys((None, "dropout", "point estimate"), Advice()),
}


def advice_for(draw: Draw) -> Advice:
    """The advice that suits whatever made this draw."""
    if is_from_sample(draw.chain):
        length = length_setting(draw.chain)
        return Advice(
            hot=f"Raise `batch_size`, and {length} with it.",
            cold=f"Raise {length}.",
            slow=f"Raise {length}, or add `chains`.",
            unfinished="",
            disagreement="raise `chains`",
            num_data="Check with all the examples that were sampled on, and with no others.",
            **advice_on_baselines(draw.chain),
        )
    if (method := draw.chain.settings.get("method")) in _BY_METHOD:
        return _BY_METHOD[method]
    # What remains is a collector's, from an optimizer with a learning rate.
    step, longer = "`learning_rate`", "raise `burn_in`"
    if draw.record.cycle is not None:
        step, longer = "the schedule's `peak`", "lengthen the cycles"
    return dataclasses.replace(
        _FOR_SAMPLERS if draw.record.num_data else Advice(),
        hot=f"Lower {step} about {{factor}} times, or use larger batches.",
        cold=f"Let it sample for longer before collecting: {longer}.",
        slow=_RUN_FOR_LONGER.format(f"raise {step}"),
        unfinished=longer,
    )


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
            - `"worse"`: the posterior predicts worse than its optimised start, or than a constant.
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
            `effective_sample_size`, `between_cycles`, `nll`, `nll_of_start` and `nll_of_constant`.
            R-hat and the sample size are medians over the predictions.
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


def check_num_data(
    num_data: int, fewest: int, most: int, source: str, advice: Advice
) -> Iterator[Finding]:
    if not fewest / _TOLERANCE <= num_data <= most * _TOLERANCE:
        count = f"{most}" if fewest == most else f"about {(fewest + most) // 2}"
        yield Finding(
            "num_data",
            f"`num_data` was {num_data}, but {source} has {count} examples. So the posterior is "
            f"too {'wide' if num_data < fewest else 'narrow'}.",
            advice.num_data,
        )


def check_baselines(comparisons: Iterable[Comparison], advice: Advice) -> Iterator[Finding]:
    for each in comparisons:
        if each.is_worse and each.baseline == "start":
            caveat = " That is a fault only if these examples were held out of training."
            yield Finding("worse", each.describe("these targets") + caveat, advice.start)
        elif each.is_worse:
            yield Finding("worse", each.describe("these targets"), advice.constant)


def check_velocity(readings: Mapping[str, Reading], advice: Advice) -> Iterator[Finding]:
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
            kind, problem, advice.to_cool(ratios[worst]) if kind == "hot" else advice.cold
        )


def check_gradients(reading: Reading, alignment: float, advice: Advice) -> Iterator[Finding]:
    """A chain that is too hot has large gradients, and so has one that is still descending."""
    kind = _verdict(reading, 1)
    if kind is None:
        return
    problem = f"The configurational temperature is {_ratio(reading):.3g} times the one asked for."
    if kind == "cold":
        yield Finding(kind, problem, advice.cold)
    elif alignment > _ALIGNED:
        problem += " The gradients point one way, so the chain was still on its way down."
        yield Finding("slow", problem, advice.or_if_unfinished(advice.slow))
    else:
        yield Finding(kind, problem, advice.or_if_unfinished(advice.to_cool(_ratio(reading))))


def check_drift(between_cycles: float, drift_cosine: float, advice: Advice) -> Iterator[Finding]:
    if between_cycles > _FROZEN_WITHIN_CYCLES and drift_cosine > _ALIGNED:
        problem = (
            "Each cycle moves the predictions the way the last did: the model is still training."
        )
        yield Finding("slow", problem, advice.or_if_unfinished(advice.slow))


def check_spread(parameters: float, share: float, advice: Advice) -> Iterator[Finding]:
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
    yield Finding("stuck", problem, advice.slow + (advice.frozen if share == 0 else ""))


def check_sample_size(
    size: float, draws: int, most_independent: int, advice: Advice
) -> Iterator[Finding]:
    """At best `most_independent` of the draws are independent: one per cycle, or else all."""
    least_size = min(_FEWEST_EFFECTIVE_DRAWS, most_independent / 3)
    if most_independent >= FEWEST_TO_JUDGE and size < least_size:
        yield Finding(
            "slow",
            f"The {draws} draws are worth about {size:.0f} independent ones: the chain is stuck, "
            "or still drifting.",
            advice.or_if_unfinished(advice.slow),
        )


def check_r_hat(r_hat: float, sizes: list[float], advice: Advice) -> Iterator[Finding]:
    """`sizes` is how many independent draws each chain has by itself."""
    groups, length = 2 * len(sizes), max(min(sizes) / 2, 2)
    by_chance = 1 + (stats.f.isf(_FALSE_ALARMS, groups - 1, groups * (length - 1)) - 1) / length
    if r_hat > max(LARGEST_R_HAT, by_chance**0.5):
        yield Finding(
            "disagreement",
            f"The chains predict differently: the median R-hat is {r_hat:.2f}. Each has seen only "
            "part of the posterior.",
            f"Keep them merged, and {advice.disagreement}.",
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


def _number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _item(text: str, bullet: str = "- ") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=bullet, subsequent_indent="  ")
