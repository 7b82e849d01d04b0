"""What `summary` returns, and how it reads."""

import dataclasses
import textwrap
from collections.abc import Mapping

_WIDTH = 88


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that looks wrong.

    Attributes:
        kind: `"num_data"`: it is not the number of examples. `"scale"`: the features or targets
            are far from unit scale. `"hot"` or `"cold"`: the measured
            temperature is above or below the one asked for. `"stuck"`: the draws hardly differ.
            `"slow"`: they are worth few independent ones, or the chain is still drifting.
            `"disagreement"`: the chains predict differently. `"seed"`: two chains had the same
            noise. More kinds may be added.
        problem: What was seen.
        advice: What to change.
    """

    kind: str
    problem: str
    advice: str


@dataclasses.dataclass(frozen=True)
class Summary:
    """The state of a posterior. Print it.

    Attributes:
        findings: What looks wrong, the likeliest cause first.
        statistics: What could be measured, of `draws`, `chains`, `cycles`, `temperature`,
            `kinetic_temperature`, `configurational_temperature`, `r_hat`, `effective_sample_size`
            and `between_cycles`. R-hat and the sample size are medians over the predictions.
        unchecked: What could not be checked, and why.
    """

    findings: tuple[Finding, ...]
    statistics: Mapping[str, float]
    unchecked: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing looks wrong. That is no proof that all is right."""
        return not self.findings

    def __repr__(self) -> str:
        rows = (f"{name:<28}{_number(value):>8}" for name, value in self.statistics.items())
        findings = [
            _item(f"{f.kind}: {f.problem}") + "\n" + _item(f.advice, "  ") for f in self.findings
        ]
        sections = ["\n".join(rows), "\n".join(["What looks wrong:", *findings])]
        if self.ok:
            sections[1] = "Nothing looks wrong" + (
                " in what could be checked." if self.unchecked else "."
            )
        if self.unchecked:
            sections.append("\n".join(["Not checked:", *map(_item, self.unchecked)]))
        return "\n\n".join(sections)


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 and abs(value) < 1e7 else f"{value:.3g}"


def _item(text: str, bullet: str = "- ") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=bullet, subsequent_indent="  ")
