"""Every check that a posterior allows, in one report."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tfp_bdl._base import Inputs, Nest, Targets, checks
from tfp_bdl._chain import has_stopped_early
from tfp_bdl._data import arrays, streams
from tfp_bdl._inference import compare_with_baselines
from tfp_bdl._keras import datasets
from tfp_bdl._model import find_random_layers, preprocess_call
from tfp_bdl._posterior import (
    BATCH_SIZE,
    FEWEST_DRAWS,
    SHARED_SEED,
    Batches,
    HeadDraws,
    Posterior,
    advice_on_seeds,
    bulk_size,
    chain_labels,
    chains_sharing_a_seed,
    cycle_labels,
    draw_groups,
    draws_of,
    median_of_finite,
    optimized_starts,
    read_draws,
    replayable_inputs,
    scalar_columns,
    split_r_hat,
)
from tfp_bdl._store import Draw
from tfp_bdl._tables import schema_of
from tfp_bdl._units import choose_units, real_heads
from tfp_bdl.diagnostics import _mixing, _report, _temperatures
from tfp_bdl.diagnostics._report import Finding, Summary

_CAUSES_FIRST = (
    "seed",
    "num_data",
    "scale",
    "stuck",
    "hot",
    "slow",
    "cold",
    "worse",
    "disagreement",
)
_COOLED = (
    "The temperature: this run was cooled automatically, and its draws are not meant to be at "
    "exactly that temperature."
)


def summary(
    posterior: Posterior,
    x: Inputs,
    y: Targets = None,
    *,
    training_data: tuple[Inputs, Targets] | Inputs | None = None,
    sample_weight: Nest = None,
    batch_size: int = BATCH_SIZE,
) -> Summary:
    """Checks a posterior, and says what looks wrong and what to change.

    The checks look for a wrong `num_data`, data far from unit scale, a chain that is hotter or
    colder than requested, a chain that is stuck or slow, chains that disagree, and predictions that
    are worse than a baseline's. They work on a loaded posterior too. The advice names only settings
    of the call that made the posterior. In this run the step is too large for such small batches:

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(256, 1))
    >>> data = bdl.batches(x, rng.normal(2 * x, 0.3), batch_size=8).repeat()
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> sampler = bdl.optimizers.SGHMC(0.01, num_data=len(x))
    >>> model.compile(sampler, bdl.likelihoods.Normal(0.3), steps_per_execution=50)
    >>> collector = bdl.callbacks.SampleCollector(burn_in=200, every=50)
    >>> _ = model.fit(data, steps_per_epoch=1200, callbacks=[collector], shuffle=False, verbose=0)
    >>> summary = bdl.diagnostics.summary(collector.posterior, x)
    >>> summary.ok, summary.findings[0].kind
    (False, 'hot')

    Args:
        posterior: A posterior from any method. Most of the checks apply only to samplers.
        x: A few hundred inputs like the training data's, to compare the draws' predictions on.
        y: Their targets, if `x` is not a dataset. The posterior is then compared with the best
            constant prediction and, after `sample` or `laplace`, with the optimised weights that
            it started from. For that, the examples must have been held out of training.
        training_data: `(x, y)` or a finite dataset, with all the training examples. They are
            counted, and give the configurational temperature, at the cost of about 40 epochs for
            each chain. Without them a sampler with no momentum has no check of its step size, and
            `num_data` is checked only if `fit` knew the data's size.
        sample_weight: The weights of `training_data`, as in training. You can also pass
            `(x, y, sample_weight)` as `training_data`. Without `training_data`, the weights of `y`.
        batch_size: Examples per pass of the model.

    Returns:
        The findings, the statistics and what could not be checked. Print it.
    """
    checkup = _Checkup(posterior)
    weights_of_y = None
    if y is not None and training_data is None:
        weights_of_y, sample_weight = sample_weight, None
    batches = _batches_of(posterior, training_data, sample_weight, batch_size)

    def read(each: Posterior) -> list[HeadDraws]:
        has_y = y is not None
        return read_draws(each, x, y, weights_of_y, batch_size=batch_size, targets=has_y).heads

    checkup.check_seeds()
    checkup.check_num_data(batches)
    checkup.check_units(x, batches)
    checkup.check_predictions(heads := read(posterior))
    checkup.check_baselines(heads, read)
    checkup.check_velocities()
    checkup.check_gradients(batches)
    findings = sorted(checkup.findings, key=lambda finding: _CAUSES_FIRST.index(finding.kind))
    return Summary(tuple(findings), checkup.statistics, tuple(dict.fromkeys(checkup.unchecked)))


class _Checkup:
    """Gathers statistics and findings. Chains are judged one by one, since settings can differ."""

    def __init__(self, posterior: Posterior) -> None:
        self._posterior, self._all_draws = posterior, draws_of(posterior)
        self._chains = chain_labels(posterior)
        self._draws = [[self._all_draws[i] for i in chain] for chain in self._chains]
        self._advice = [_report.advice_for(draws[-1]) for draws in self._draws]
        self._repeated_seeds = chains_sharing_a_seed(self._all_draws)
        self._count: int | None = None
        self._faults: list[set[str]] = [set() for _ in self._chains]
        self.findings: list[Finding] = []
        self.unchecked: list[str] = []
        self.statistics: dict[str, float] = {"draws": len(posterior), "chains": len(self._chains)}
        if None not in posterior.cycles:
            self.statistics["cycles"] = len(cycle_labels(posterior))

    def check_seeds(self) -> None:
        ids = [draws[0].chain.id for draws in self._draws]
        for repeat, original in self._repeated_seeds.items():
            problem = f"Chains {ids.index(original)} and {ids.index(repeat)} {SHARED_SEED}"
            both = [chain for chain in self._all_draws.chains if chain.id in (repeat, original)]
            self.findings.append(Finding("seed", problem, advice_on_seeds(both)))

    def check_num_data(self, batches: Batches | None) -> None:
        if batches is not None:
            self._count = sum(map(streams.count_examples, batches()))
        for chain, draws in enumerate(self._draws):
            for num_data, examples in dict.fromkeys(_sizes(draws)):
                if self._count is not None:
                    examples, source = (self._count, self._count), "`training_data`"
                else:
                    source = "the data given to `fit`"
                if examples is None:
                    self.unchecked.append("`num_data`: pass `training_data`, to be counted.")
                else:
                    self._add(chain, _report.check_num_data, num_data, *examples, source)

    def check_units(self, x: Inputs, batches: Batches | None) -> None:
        """A generator `x` can be read only once, and is left for the predictions.

        An estimator's model scales its table and its targets by itself.
        """
        model = self._draws[0][0].chain.function.model
        if schema_of(model) or (batches is None and isinstance(x, Iterator)):
            return
        with datasets.keeping_position(x):
            some = next(batches() if batches else streams.weighted(x, None, None, BATCH_SIZE))
        [some] = preprocess_call(model, [some])
        heads = real_heads(model, self._posterior.likelihood, [some])
        for problem in choose_units(model, heads, [some], may_scale=False)[1]:
            self.findings.append(Finding("scale", problem.text, problem.cure))

    def check_predictions(self, heads: list[HeadDraws]) -> None:
        values = scalar_columns(heads)
        cycles = cycle_labels(self._posterior)
        if 1 < len(cycles) < len(values) and "cycles" in self.statistics:
            self.statistics["between_cycles"] = _mixing.variance_between_cycles(values, cycles)
        if not all(draw.is_markov for draw in self._all_draws):
            self.unchecked.append("Mixing: draws from a model are independent, not a chain.")
        elif any(has_stopped_early(chain.settings) for chain in self._all_draws.chains):
            self.unchecked.append("Mixing: the pilot chains chose an ensemble that stops early.")
        elif min(map(len, self._chains)) < FEWEST_DRAWS:
            self.unchecked.append(f"Mixing: the check needs {FEWEST_DRAWS} draws in each chain.")
        else:
            self._check_spread(heads, values)
            self._check_mixing(values)

    def check_baselines(
        self, heads: list[HeadDraws], read: Callable[[Posterior], list[HeadDraws]]
    ) -> None:
        if not (sizes := {len(head.y) for head in heads if head.y is not None}):
            if any(head.prediction for head in heads):
                self.unchecked.append("How well it predicts: pass `y`, for held-out examples.")
            return
        is_training = any(c.settings.get("num_data") in sizes for c in self._all_draws.chains)
        if is_training and optimized_starts(self._all_draws):
            self.unchecked.append(
                "The optimised start: `y` is as long as the training data, and so is taken for it. "
                "Pass another number of held-out examples."
            )
        comparisons = compare_with_baselines(self._posterior, heads, None if is_training else read)
        for each in comparisons:
            self.statistics |= {"nll": each.nll, f"nll_of_{each.baseline}": each.baseline_nll}
        self.findings += _report.check_baselines(comparisons, self._shared_advice())

    def check_velocities(self) -> None:
        records = [draw.record for draw in self._all_draws]
        if asked := [r.temperature for r in records if r.temperature is not None]:
            self.statistics["temperature"] = float(np.mean(asked))
        if (kinetic := _temperatures.mean_kinetic_temperature(records)) is not None:
            self.statistics["kinetic_temperature"] = kinetic
        for chain, draws in enumerate(self._draws):
            # A stuck chain's velocity may be a steady descent, which measures no temperature.
            if "stuck" not in self._faults[chain] and not _is_cooled(draws):
                readings_of_chain = _temperatures.readings([draw.record for draw in draws])
                self._add(chain, _report.check_velocity, readings_of_chain)

    def check_gradients(self, batches: Batches | None) -> None:
        temperatures = []
        for chain, draws in enumerate(self._draws):
            record = draws[-1].record
            if not record.temperature:
                self.unchecked.append("The temperature: the draws record none above zero.")
            elif _is_cooled(draws):
                self.unchecked.append(_COOLED)
            elif batches is not None and _temperatures.lacks_weights(draws, batches):
                self.unchecked.append(f"The configurational temperature. {_temperatures.WEIGHTED}")
            elif batches is not None:
                temperatures += self._check_gradients_of(chain, batches)
            elif not record.kinetic:
                self.unchecked.append("The step size: without momentum it takes `training_data`.")
        if temperatures:
            self.statistics["configurational_temperature"] = float(np.mean(temperatures))

    def _check_gradients_of(self, chain: int, batches: Batches) -> list[float]:
        draws = _temperatures.spread_evenly(self._draws[chain], _temperatures.MAX_DRAWS)
        try:
            reading, alignment = _temperatures.measure(self._posterior, draws, batches, seed=0)
        except _temperatures.NotMeasurableError as error:
            self.unchecked.append(f"The configurational temperature. {error}")
            return []
        # Any other fault also shifts this temperature, and its own finding gives better advice.
        if not self._faults[chain]:
            self._add(chain, _report.check_gradients, reading, alignment)
        return [reading.temperature]

    def _check_spread(self, heads: list[HeadDraws], values: np.ndarray) -> None:
        records = [draws[-1].record for draws in self._draws]
        # Draws that run side by side can round differently, even where they are the same.
        outputs = heads[0].prediction.outputs if heads[0].prediction else heads[0].values
        rounding = 4 * np.finfo(np.result_type(outputs.dtype, np.float32)).eps
        variances = [
            values[rows].var(axis=0).sum() / (record.temperature or 1)
            for rows, record in zip(self._chains, records, strict=True)
        ]
        largest = max(variances)
        for chain, (rows, record) in enumerate(zip(self._chains, records, strict=True)):
            parameters = share = np.nan
            if record.temperature and record.num_data and not _is_cooled(self._draws[chain]):
                relative = sum(_mixing.variance_over_noise(head, rows) for head in heads)
                parameters = relative * record.num_data / record.temperature
            if np.ptp(values[rows], axis=0).max() <= rounding * np.abs(values[rows]).max():
                share = 0.0
            elif _most_independent(self._draws[chain]) >= _report.FEWEST_TO_JUDGE:
                share = variances[chain] / largest
            self._add(chain, _report.check_spread, parameters, share)

    def _check_mixing(self, values: np.ndarray) -> None:
        pairs = zip(self._chains, self._draws, strict=True)
        independent = [
            rows for rows, draws in pairs if draws[0].chain.id not in self._repeated_seeds
        ]
        r_hat = median_of_finite(split_r_hat(values, independent))
        self.statistics["r_hat"] = r_hat
        self.statistics["effective_sample_size"] = median_of_finite(bulk_size(values, independent))
        sizes = [
            self._check_autocorrelation(chain, values[rows])
            for chain, rows in enumerate(self._chains)
        ]
        if len(independent) > 1 and not any(self._faults):
            self.findings += _report.check_r_hat(r_hat, sizes, self._shared_advice())

    def _check_autocorrelation(self, chain: int, values: np.ndarray) -> float:
        """Returns how many independent draws the chain has by itself."""
        size = median_of_finite(bulk_size(values, [np.arange(len(values))]))
        most_independent = _most_independent(self._draws[chain])
        cycles = draw_groups(draw.record.cycle for draw in self._draws[chain])
        if most_independent < _report.FEWEST_TO_JUDGE:
            unit = "draws" if self._draws[chain][-1].record.cycle is None else "cycles"
            self.unchecked.append(
                f"Mixing: with under {_report.FEWEST_TO_JUDGE} {unit} in a chain, a poor R-hat or "
                "sample size can be chance."
            )
        if "stuck" not in self._faults[chain]:
            self._add(chain, _report.check_sample_size, size, len(values), most_independent)
        if 3 <= len(cycles) <= len(values) / 2 and not self._faults[chain] & {"stuck", "slow"}:
            between = _mixing.variance_between_cycles(values, cycles)
            self._add(chain, _report.check_drift, between, _mixing.drift_cosine(values, cycles))
        return min(size, most_independent)

    def _shared_advice(self) -> _report.Advice:
        """Chains that were made in different ways have no setting in common."""
        return self._advice[0] if len(set(self._advice)) == 1 else _report.Advice()

    def _add(self, chain: int, check: Callable[..., Iterable[Finding]], *measured: Any) -> None:
        for finding in check(*measured, self._advice[chain]):
            self._faults[chain].add(finding.kind)
            prefix = f"In chain {chain}. " if len(self._chains) > 1 else ""
            self.findings.append(dataclasses.replace(finding, problem=prefix + finding.problem))


def _batches_of(
    posterior: Posterior, data: Inputs, sample_weight: Nest, batch_size: int
) -> Batches | None:
    if data is None and sample_weight is None:
        return None
    parts = (data, None) if arrays.is_stream(data) else data
    if not isinstance(parts, tuple | list) or len(parts) not in (2, 2 + (sample_weight is None)):
        rule = "`(x, y)` or a dataset, with its weights given once"
        raise TypeError(checks.message("training_data", rule, type(data)))
    x, y, weights = (*parts, sample_weight)[:3]
    return replayable_inputs(posterior, x, y, weights, batch_size)


def _sizes(draws: list[Draw]) -> Iterable[tuple[int, tuple[int, int] | None]]:
    """Each `num_data` in use, and bounds on the data that went with it."""
    for record in (draw.record for draw in draws):
        if record.num_data and record.examples:
            fewest, most = record.examples
            # The bounds are a batch apart, and `drop_remainder` may have hidden up to one more.
            yield record.num_data, (fewest, most + (most - fewest))
        elif record.num_data:
            yield record.num_data, None
    for layer in find_random_layers(draws[0].chain.function.model):
        if hasattr(layer, "num_data"):
            yield layer.num_data, None


def _is_cooled(draws: list[Draw]) -> bool:
    """Whether `sample` chose a temperature below 1, where minibatch noise may be the hotter."""
    return bool(draws[0].chain.settings.get("is_cooled"))


def _most_independent(draws: list[Draw]) -> int:
    """How many draws could be independent: those of one cycle are not meant to be."""
    cycles = {draw.record.cycle for draw in draws}
    return len(draws) if None in cycles else len(cycles)
