"""`sample` within a time budget, and carried on with more data or more chains."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, problems
from tests.inference.test_exact import COPIES, whitened
from tfp_bdl._backend import Team
from tfp_bdl._chain import Loop
from tfp_bdl._inference import budget, grouped, job, recipe
from tfp_bdl._inference.data import read
from tfp_bdl._inference.origins import Asked, FromScratch

pytestmark = pytest.mark.filterwarnings("ignore:Each chain explores")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(48, 2)).astype("float32")
Y = X @ [2, -1] + RNG.normal(size=48) + np.where(np.arange(48) < 12, 0, 2 * X[:, 1])
TARGETS, NORMAL, PRIOR = np.tile(Y[:, None], COPIES), bdl.likelihoods.Normal(1.0), 0.3


def sample(rows=48, **options):
    def make():
        return keras.Sequential([keras.Input((2,)), keras.layers.Dense(COPIES, use_bias=False)])

    options = {"likelihood": NORMAL, "seed": 0, "verbose": 0} | options
    return bdl.sample(make, X[:rows], TARGETS[:rows], **options)


class Clock:
    """Each step takes 10 ms, and each compilation a second."""

    def __init__(self, monkeypatch):
        self.now, self.compilations = 0.0, 0
        advance, make = Loop.advance, Loop.__init__

        def timed_advance(loop, state, chunk, steps, *rest, **options):
            self.now += 0.01 * len(steps)
            return advance(loop, state, chunk, steps, *rest, **options)

        def timed_make(*arguments, **options):
            self.now, self.compilations = self.now + 1, self.compilations + 1
            make(*arguments, **options)

        monkeypatch.setattr(Loop, "advance", timed_advance)
        monkeypatch.setattr(Loop, "__init__", timed_make)
        monkeypatch.setattr(budget, "clock", lambda: self.now)
        monkeypatch.setattr(grouped, "_count_cores", lambda: 1)


def test_a_budget_is_used_and_kept_and_its_plan_is_that_of_any_added_chain(monkeypatch, tmp_path):
    clock, options = Clock(monkeypatch), {"max_seconds": 300, "directory": tmp_path}
    timed = sample(chains=2, **options)
    epochs = timed.settings["epochs"]
    assert 0.85 * 300 < clock.now < 300
    assert epochs > 12_000  # The default.
    assert (timed.steps[-1], clock.compilations) == (epochs, 1)
    plain = sample(chains=3, epochs=epochs, batch_size=timed.settings["batch_size"])

    for owner, name in (recipe.Planner, "choose"), (job, "default_priors"):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("It chose anew."))
    with pytest.raises(FileExistsError, match=r"but chains=2 became 1\. "):
        sample(chains=1, **options)
    with pytest.raises(FileExistsError, match=rf"but epochs={epochs} became 50\. "):
        sample(chains=3, epochs=50, **options)
    with pytest.warns(bdl.BayesWarning, match="keeps its plan, whose rest takes about 2.. minutes"):
        more = sample(chains=3, directory=tmp_path, max_seconds=60)
    assert more.settings == timed.settings == plain.settings | {"is_by_budget": True}
    assert more.chains[: len(timed)] == timed.chains
    np.testing.assert_array_equal(*map(methods.all_weights, (bdl.Posterior.load(tmp_path), plain)))


@pytest.mark.parametrize(("seconds", "has_pilots"), [(2, False), (100, True)])
def test_a_small_budget_takes_smaller_batches_and_no_pilots(seconds, has_pilots, monkeypatch):
    monkeypatch.setattr(budget, "clock", lambda: 0.0)
    x, y = problems.classification(400)
    model = keras.Sequential([problems.dense(20), problems.dense(inputs=20)])
    asked = Asked(bdl.likelihoods.Categorical(), "auto", 1, None, None, None, True, False)
    data = read(x, y, None, None)
    run = job.Job.prepare(FromScratch(model), asked, data, None, [], None, 0, Team())
    usual = run.recipe.batch_size

    def seconds_for(epochs):
        return sum(0.01 * c.recipe.steps for stage in run.stages(epochs, 0) for c in stage.chains)

    run.fit_into(budget.Budget(seconds), seconds_for)
    assert (run.pilots is not None, run.recipe.batch_size == usual) == (has_pilots, has_pilots)
    assert 0.8 * seconds < seconds_for(run.recipe.epochs) < seconds


def test_epochs_limit_a_budget_and_a_budget_that_is_too_small_is_refused(monkeypatch):
    monkeypatch.setattr(budget, "clock", lambda: 0.0)
    most_epochs = budget.Budget(100).most_epochs
    assert [most_epochs(float, 40, most) for most in (40, 60, 200, None)] == [40, 60, 90, 90]
    with pytest.raises(ValueError, match=r"`max_seconds`.*99 epochs need about 110 seconds"):
        most_epochs(float, 99, None)


def test_carrying_on_with_more_data_and_chains_gives_the_exact_posterior(tmp_path):
    sample(12, prior=bdl.priors.Normal(PRIOR), chains=2, epochs=100).save(tmp_path)
    earlier = bdl.Posterior.load(tmp_path)
    later = bdl.sample(earlier, X, TARGETS, chains=3, seed=0, verbose=0)
    errors = whitened(later, X, Y, PRIOR)
    np.testing.assert_allclose(errors.mean(axis=0), 0, atol=0.05)
    np.testing.assert_allclose(np.cov(errors.T), np.eye(2), atol=0.09)
    assert (later.settings["num_data"], len(set(later.chains))) == (48, 3)
    assert len({draw.record.seed for each in (earlier, later) for draw in each._draws}) == 5


def test_a_chain_starts_at_its_last_draw_and_an_error_keeps_it_once_it_has_finished():
    model, starts = problems.dense(), []
    x, y = problems.classification()
    sampler = bdl.optimizers.SGLD(0.01, num_data=48, temperature=0.5, seed=1)
    earlier = problems.collect(model, x, y, bdl.likelihoods.Categorical(), optimizer=sampler)
    earlier, before = earlier.posterior, model.get_weights()

    class FailsInTheSecondChain(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            starts.append(self.model.get_weights())
            if len(starts) == 2:
                raise MemoryError

    options = {"chains": 2, "epochs": 14, "batch_size": 16, "seed": 0, "verbose": 0}
    with pytest.warns(bdl.BayesWarning, match="MemoryError|of 1 of 2 chains"):
        # The budget's trial must not show in the callback.
        later = bdl.sample(
            earlier, x, y, max_seconds=1e9, callbacks=[FailsInTheSecondChain()], **options
        )
    np.testing.assert_equal(starts, [earlier.get_weights(-1), earlier.get_weights(-2)])
    np.testing.assert_equal(model.get_weights(), before)
    assert (later.steps[-1], later.settings["temperature"]) == (42, 0.5)


def test_only_a_samplers_draws_are_carried_on():
    point = bdl.Posterior.from_model(problems.dense(), num_draws=1, likelihood=NORMAL)
    with pytest.raises(ValueError, match="no other has chains to carry on"):
        bdl.sample(point, X, Y)
