"""The baselines that a posterior must beat, and advice that suits the call that made it."""

import inspect
import re

import keras
import numpy as np
import pytest
from scipy import stats

import tfp_bdl as bdl
from tests import problems, synthetic
from tfp_bdl._data import Rows
from tfp_bdl._inference.closing import closing_line
from tfp_bdl._posterior import constant_losses, draws_of, held_in_memory
from tfp_bdl.diagnostics import summary
from tfp_bdl.likelihoods import Bernoulli, Categorical, Normal, Poisson, Scorer

PROBLEM = synthetic.Regression(size=400)
X, Y = PROBLEM.x, PROBLEM.y
OF_SAMPLE = {"method": "AutoSGHMC", "seed": 0, "num_data": 100}
ESTIMATORS = {"prior", "chains", "epochs", "batch_size", "temperature"}
HOT = {"kinetic": [("a", 500.0, 100)]}


class InOrder(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.batches = list(zip(np.split(x, 20), np.split(y, 20), strict=True))

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def chain(settings=OF_SAMPLE, start=PROBLEM.mean, **options):
    posterior = PROBLEM.chain(40, **options)
    [made] = draws_of(posterior).chains
    made.settings, made.optimized = settings, {0: np.float32(start)[:, None]}
    return posterior


def worse(report):
    return [finding.problem for finding in report.findings if finding.kind == "worse"]


@pytest.mark.parametrize(
    ("settings", "record", "takes"),
    [
        (OF_SAMPLE, {}, ESTIMATORS),
        (OF_SAMPLE | {"is_by_budget": True}, {}, ESTIMATORS ^ {"epochs", "max_seconds"}),
        ({"method": "AutoSGHMC"}, {}, {"tolerance", "steps", "cycles", "exploration", "prior"}),
        ({"method": "SGHMC"}, {}, {"learning_rate", "burn_in", "prior"}),
        ({"method": "SGHMC"}, {"per_cycle": 1}, {"peak", "prior"}),
        ({"method": "SGFS"}, {}, {"alpha", "burn_in", "prior"}),
    ],
)
def test_advice_names_only_settings_of_the_call(settings, record, takes):
    faults = [HOT, {"kinetic": [("a", 20.0, 100)]}, {"variance": 0}, {"correlation": 0.99}]
    faults += [{"shift": 100}]
    found = [f for own in faults for f in summary(chain(settings, **own, **record), X, Y).findings]
    assert {finding.kind for finding in found} == {"hot", "cold", "stuck", "slow", "worse"}
    named = set(re.findall("`(.+?)`", " ".join(finding.advice for finding in found)))
    assert named
    assert named <= takes
    assert inspect.signature(bdl.sample).parameters.keys() >= ESTIMATORS


def test_a_run_that_was_cooled_automatically_may_be_hot():
    assert summary(chain(**HOT), X).findings[0].kind == "hot"
    assert summary(chain(OF_SAMPLE | {"is_cooled": True}, variance=1e-3, **HOT), X).ok


@pytest.mark.parametrize("likelihood", [Categorical(), Bernoulli(), Normal(), Poisson()], ids=str)
def test_the_constant_is_the_best_one_and_skips_missing_targets(likelihood):
    rng = np.random.default_rng(0)
    if isinstance(likelihood, Normal):
        y, width = rng.normal(5e4, 3e3, 200), 2
        best = -stats.norm.logpdf(y, y.mean(), y.std()).sum()
    elif isinstance(likelihood, Poisson):
        y, width = rng.poisson(30, 200), 1
        best = -stats.poisson.logpmf(y, y.mean()).sum()
    else:
        y, width = rng.random(200) < 0.2, 1 + 2 * isinstance(likelihood, Categorical)
        best = 200 * stats.bernoulli.entropy(y.mean())
    outputs = rng.normal(size=(2, 201, width)) + ([4e4, 500] if width == 2 else 0)
    prediction = bdl.Prediction(outputs, likelihood)
    losses = constant_losses(Scorer(prediction, np.r_[y, np.nan], np.r_[np.ones(200), 0]))
    assert losses.sum() == pytest.approx(best + width, abs=0.2)


def test_the_start_is_a_baseline_after_saving_but_never_on_training_rows(tmp_path):
    chain(variance=30).save(tmp_path)
    loaded = bdl.Posterior.load(tmp_path)
    assert len(loaded) == 40
    too_wide = held_in_memory(loaded)
    next(tmp_path.glob("*/optimized.npz")).write_bytes(b"")
    with pytest.warns(bdl.BayesWarning, match="optimized.npz"):
        whole = bdl.Posterior.load(tmp_path, skip_damaged=True)
    assert "nll_of_start" not in summary(whole, X, Y).statistics

    report = summary(too_wide, X, Y)
    assert ["optimised start" in problem for problem in worse(report)] == [True]
    assert report.statistics["nll"] == pytest.approx(too_wide.evaluate(X, Y)["nll"])
    of_start = -stats.norm.logpdf(Y, X @ PROBLEM.mean).mean()
    assert report.statistics["nll_of_start"] == pytest.approx(of_start, rel=1e-5)
    assert not worse(summary(too_wide, X[:100], Y[:100]))
    few = summary(too_wide, X[:30], Y[:30])  # The gap on so few rows could be chance.
    assert few.statistics["nll"] > few.statistics["nll_of_start"] + 0.02
    assert not worse(few)
    assert not worse(summary(chain(), X, Y))


def test_the_closing_line_says_what_its_rows_can_show():
    rows, order = Rows(X, Y), np.argsort(Y)
    in_order = Rows(InOrder(X[order], Y[order]))
    assert "worse" not in closing_line(chain(), rows, in_order)
    assert "worse" not in closing_line(chain(variance=30), rows, None)
    for held_out in (rows, in_order):
        assert "than its own optimised start" in closing_line(chain(variance=30), rows, held_out)
    assert "training data worse than a constant" in closing_line(chain(shift=100), rows, None)


def test_the_start_of_laplace_is_the_trained_network():
    (x, y), model = problems.classification(), problems.dense()
    options = {"likelihood": Categorical(), "num_draws": 4, "seed": 0, "verbose": 0}
    posterior = bdl.laplace(model, x, y, **options)
    trained = bdl.Posterior.from_model(model, num_draws=1, likelihood=posterior.likelihood)
    found = summary(posterior, x[:20], y[:20]).statistics["nll_of_start"]
    assert found == pytest.approx(trained.evaluate(x[:20], y[:20])["nll"], rel=1e-5)


@pytest.mark.filterwarnings("ignore:Each chain explores")
def test_sample_keeps_its_start_with_statistics_of_its_own(tmp_path, capsys):
    def make():
        return keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(1)])

    options = {"chains": 1, "epochs": 40, "seed": 0, "directory": tmp_path}
    held_out = X[100:], -Y[100:]
    bdl.sample(make, X[:100], Y[:100], likelihood=Normal(1.0), validation_data=held_out, **options)
    assert "validation data worse than a constant" in capsys.readouterr().out
    [made] = draws_of(bdl.Posterior.load(tmp_path)).chains
    np.testing.assert_allclose(made.optimized()[2], X[:100].mean(axis=0), atol=1e-5)
