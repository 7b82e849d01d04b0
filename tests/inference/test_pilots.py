"""The pilot chains of `sample`: what they train on, and what is chosen from them."""

import functools
import types

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems
from tests.inference.test_recipe import CATEGORICAL, images, network, planner
from tfp_bdl._chain import ENSEMBLE_TEMPERATURE
from tfp_bdl._data import Rows
from tfp_bdl._inference import job, pilots
from tfp_bdl._inference.data import read
from tfp_bdl._inference.pilots import Pilots
from tfp_bdl._inference.recipe import Planner, fewest_epochs

pilots_of = functools.partial(Pilots.of, starts=(), may_stop_early=True)


def choose(slopes, x, y, temperatures=(1.0, 0.04), *, several=False):
    """Each pilot is a logistic regression, and has a quarter of the epochs of the one before."""
    members = []
    for slope in slopes:
        model = problems.dense(1, inputs=1)
        model.set_weights([np.full((1, 1), slope), np.zeros(1)])
        likelihood = bdl.likelihoods.Bernoulli()
        members.append(bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihood))
    recipes = [
        types.SimpleNamespace(temperature=each, epochs=64 // 4**i)
        for i, each in enumerate(temperatures)
    ]

    def pooled(group):
        return bdl.Posterior.merge([members[i] for i in group])

    return pilots.choose(recipes, pooled, Rows(x, np.float32(y)), for_several_chains=several)


def test_pilots_are_scored_on_rows_that_they_do_not_train_on():
    whole = planner(500, network(100), CATEGORICAL)
    part, held_out, *_ = found = pilots_of(whole, None)
    assert sorted([*part.data.rows.y, *held_out.y]) == list(range(500))
    recipe = whole.choose(epochs=None, batch_size=None, temperature=None)
    trials = found.recipes(recipe)
    assert {trial.num_data for trial in trials} == {500 - len(held_out.y)}
    assert pilots_of(whole, held_out).planner is whole
    assert pilots_of(planner(5000, network(4), CATEGORICAL), None) is None


@pytest.mark.parametrize("rows", [100, 130, 500, 5000])
def test_the_shortest_run_that_a_budget_tries_has_pilots_that_can_run(rows):
    whole = planner(rows, network(100), CATEGORICAL)
    shortest = whole.choose(epochs=fewest_epochs(rows // 50), batch_size=50, temperature=None)
    trials = pilots_of(whole, None).recipes(shortest)
    assert min(trial.steps for trial in trials) >= 40


def test_pilots_read_a_small_dataset_as_arrays_unless_it_may_augment_images():
    for model, has_pilots in (network(100), True), (images(), False):
        x = np.zeros((200, *model.input_shape[1:]), "float32")
        data = read(bdl.batches(x, np.arange(200), batch_size=32), None, None, None)
        found = pilots_of(Planner([model], data, CATEGORICAL), None)
        assert bool(found) == has_pilots
        if found:
            assert sorted([*found.planner.data.rows.y, *found.held_out.y]) == list(range(200))


def test_noisy_labels_stay_warm_and_clean_ones_are_cooled():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(320, 1)).astype("float32")
    assert choose([2, 14], x, rng.logistic(2 * x) > 0) == (1, None)
    assert choose([2, 14], x, x > 0) == (0.04, None)
    # One confident mistake nearly undoes the colder one's gains, which chance could then explain.
    x = np.float32([[0.5]] * 31 + [[-0.7]])
    warm, cold = (np.logaddexp(0, -slope * x).mean() for slope in (2, 14))
    assert cold < warm
    assert choose([2, 14], x, np.ones((32, 1))) == (1, None)


def test_several_chains_take_the_setting_between_two_pilots_that_do_best_together():
    x, y = np.ones((64, 1), "float32"), np.arange(64)[:, None] < 32
    assert choose([2, -3], x, y) == (1, None)
    assert choose([2, -3], x, y, several=True) == (0.2, None)
    early = [ENSEMBLE_TEMPERATURE] * 2
    assert choose([2, -3], x, y, early, several=True) == (ENSEMBLE_TEMPERATURE, 32)
    assert choose([3, -1], x, y, [1.0, early[0]], several=True) == (ENSEMBLE_TEMPERATURE, 16)


def test_an_ensemble_must_win_more_clearly_than_a_colder_sampler():
    x, y = np.ones((32, 1), "float32"), np.arange(32)[:, None] < 18
    # The second gains 0.06 for each example, with a standard error of 0.08.
    assert choose([1, 0.1], x, y) == (0.04, None)
    assert choose([1, 0.1], x, y, [1.0, ENSEMBLE_TEMPERATURE]) == (1, None)


@pytest.mark.filterwarnings("ignore:Each chain explores")
def test_chains_stop_early_if_longer_ones_overfit_and_later_pilots_start_unfitted(monkeypatch):
    """The regularizers are too weak a prior for labels that are mostly noise."""

    def make():
        options = {"kernel_regularizer": keras.regularizers.L2(1e-6)}
        body = keras.layers.Dense(24, "relu", **options), keras.layers.Dense(2, **options)
        return keras.Sequential([keras.Input((10,)), *body])

    rng = np.random.default_rng(0)
    x = rng.normal(size=(2300, 10)).astype("float32")
    y = np.int32(rng.logistic(x[:, 0]) > 0)
    options = {"likelihood": CATEGORICAL, "chains": 1, "seed": 0, "verbose": 0}
    posterior = bdl.sample(make, x[:300], y[:300], **options)
    assert posterior.settings["temperature"] == ENSEMBLE_TEMPERATURE
    assert posterior.settings["epochs"] < posterior.settings["pilot_epochs"] / 10
    assert posterior.evaluate(x[300:], y[300:], verbose=0)["nll"] < 0.85
    assert not bdl.diagnostics.summary(posterior, x[300:]).findings

    class SeenError(Exception):
        pass

    def stop_at_the_pilots(run):
        assert {pilot.recipe.temperature for pilot in pilot_chains(run)} == {1, 0.3, 0.1, 0.01}
        assert np.any(run.starts[0].weights[1])
        assert not np.any(run.pilots.starts[0].weights[1])  # A bias starts at 0.
        raise SeenError

    pilot_chains = job.Job.pilot_chains
    monkeypatch.setattr(job.Job, "pilot_chains", stop_at_the_pilots)
    with pytest.raises(SeenError):
        bdl.sample(posterior, x[:300], y[:300], verbose=0)
