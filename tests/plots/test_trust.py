import numpy as np
import pytest
from matplotlib import pyplot
from scipy import special, stats

import tfp_bdl as bdl
from tests import posteriors
from tests.held_out import reading
from tfp_bdl import likelihoods, plots


@pytest.fixture(autouse=True)
def closing():
    yield
    pyplot.close("all")


def coverages(figure):
    """By label, the share that is covered and whether it is marked as too low."""
    figure.draw_without_rendering()
    ax = figure.axes[1]
    pairs = zip(ax.get_yticklabels(), (each[0] for each in ax.containers), strict=True)
    return {t.get_text(): (dot.get_xdata()[0], dot.get_color() == "tab:red") for t, dot in pairs}


def test_a_regression_shows_its_noisy_group_and_its_split():
    rng, groups = np.random.default_rng(0), np.repeat(["calm", "wild"], 2000)
    y = rng.normal(0, np.where(groups == "calm", 1, 2))
    model = posteriors.mlp(width=1)
    states = [np.zeros((2, 4, 1), "float32"), np.arctanh(np.float32([[-0.6], [0.6]]))]
    posterior = bdl.Posterior.from_chain(model, states, likelihood=likelihoods.Normal(0.8))
    figure = plots.trust(posterior, np.zeros((4000, 4)), y, groups=groups)
    assert coverages(figure) == {
        "calm (2,000)": (pytest.approx(0.9, abs=0.02), False),
        "wild (2,000)": (pytest.approx(2 * stats.norm.cdf(1.645 / 2) - 1, abs=0.03), True),
    }
    assert [each.get_text()[-3:] for each in figure.axes[3].get_legend().get_texts()] == [
        "64%",
        "36%",
    ]
    assert len(coverages(plots.trust(reading(likelihoods.Normal(1.0), [1]), y[:, None], y))) == 5


def test_a_classifier_shows_its_rare_class():
    rng = np.random.default_rng(0)
    y = (rng.random(4000) < 0.05).astype(int)
    logits = 1.5 * rng.normal(1.5 * y) + special.logit(0.05) - 1.125
    found = coverages(plots.trust(reading(likelihoods.Bernoulli(), [1]), logits[:, None], y))
    exact = np.mean(special.expit(logits[y == 1]) > 0.1)
    assert list(found.values())[1] == (pytest.approx(exact), True)


def test_of_many_groups_the_least_covered_are_shown():
    y, groups = np.zeros((400, 1)), np.arange(400) % 40
    y[groups == 33] = 9
    found = coverages(plots.trust(reading(likelihoods.Normal(1.0), [1]), 0 * y, y, groups=groups))
    assert len(found) == 15 and found["33 (10)"] == (0, True)


def test_one_of_several_heads_must_be_chosen():
    posterior, x = posteriors.strings_and_heads()
    y = {"price": np.arange(7.0), "kind": np.arange(7) % 3}
    assert list(coverages(plots.trust(posterior, x, y, head="kind"))) == ["0 (3)", "1 (2)", "2 (2)"]
    with pytest.raises(ValueError, match="`head` must be"):
        plots.trust(posterior, x, y)
