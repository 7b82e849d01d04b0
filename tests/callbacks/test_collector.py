import warnings

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems
from tests.backends import tf
from tfp_bdl.callbacks import SampleCollector
from tfp_bdl.optimizers import PSGLD, SGLD

X, Y = problems.classification(40)
CYCLES = bdl.schedules.Cyclical(0.1, steps_per_cycle=20, exploration=0.6)


def compiled(optimizer=None, loss=None, model=None, **options):
    model = model or problems.dense()
    model.compile(
        optimizer or SGLD(0.1, num_data=40), loss or bdl.likelihoods.Categorical(), **options
    )
    return model


def run(model, collector, *, epochs=4, data=None, callbacks=(), **options):
    """Ten steps an epoch."""
    data = bdl.batches(X, Y, batch_size=4) if data is None else data
    return problems.fit(model, data, epochs=epochs, callbacks=[collector, *callbacks], **options)


@pytest.mark.parametrize(
    ("optimizer", "options", "steps"),
    [
        (lambda: SGLD(CYCLES, num_data=40), {"samples_per_cycle": 2}, [16, 20, 36, 40]),
        (lambda: SGLD(CYCLES, num_data=40), {"burn_in": 20}, [34, 36, 38, 40]),
        (lambda: SGLD(CYCLES, num_data=40), {"every": 4}, [16, 20, 36, 40]),
        (lambda: SGLD(0.1, num_data=40), {"every": 12, "burn_in": 3}, [15, 27, 39]),
        (lambda: SGLD(0.1, num_data=40), {"burn_in": 10}, [20, 30, 40]),
        (lambda: SGLD(0.1, num_data=40), {"every": 1, "max_samples": 5}, [8, 16, 24, 32, 40]),
        (lambda: PSGLD(0.01, num_data=40, adaptation_steps=30), {"every": 5}, [35, 40]),
        (lambda: keras.optimizers.SGD(CYCLES), {"samples_per_cycle": 1}, [20, 40]),
    ],
)
def test_samples_are_the_weights_at_the_planned_steps(optimizer, options, steps):
    model, collector, path = compiled(optimizer()), SampleCollector(**options), []
    recorder = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: path.append(recorder.model.get_weights()[0])
    )
    run(model, collector, callbacks=[recorder])
    assert collector.posterior.steps == steps
    np.testing.assert_array_equal(
        problems.weight_draws(collector.posterior), np.array(path)[np.array(steps) - 1]
    )


def test_logs_and_records(capsys):
    collector = SampleCollector(samples_per_cycle=2)
    model = compiled(SGLD(CYCLES, num_data=40))
    data = bdl.batches(X, Y, batch_size=4)
    history = model.fit(data, epochs=4, callbacks=[collector], shuffle=False, verbose=2).history
    assert (history["stage"], history["samples"]) == ([0, 1, 0, 1], [0, 2, 2, 4])
    np.testing.assert_allclose(history["step_size"], [CYCLES(9), CYCLES(19)] * 2)
    assert "step_size" in capsys.readouterr().out
    assert collector.posterior.cycles == [0, 0, 1, 1]
    np.testing.assert_allclose(collector.posterior.step_sizes, [CYCLES(15), CYCLES(19)] * 2)


def test_sixteen_steps_per_execution():
    schedule = bdl.schedules.Cyclical(0.1, steps_per_cycle=64, exploration=0.5)
    model = compiled(SGLD(schedule, num_data=40), steps_per_execution=16)
    repeating = {"data": bdl.batches(X, Y, batch_size=4).repeat(), "steps_per_epoch": 60}
    with pytest.raises(ValueError, match=r"after \[40, 56, 104\].*steps_per_execution=16"):
        run(model, SampleCollector(samples_per_cycle=4), epochs=2, **repeating)
    assert model.optimizer.iterations.numpy() == 0
    collector = SampleCollector(samples_per_cycle=2)
    run(model, collector, epochs=2, **repeating)
    assert collector.posterior.steps == [48, 64, 112, 128]


def test_a_run_of_unknown_length_is_thinned_as_it_goes(tmp_path):
    collector = SampleCollector(every=1, max_samples=6, directory=tmp_path)
    run(
        compiled(),
        collector,
        epochs=10,
        data=problems.of_unknown_length(bdl.batches(X, Y, batch_size=4)),
    )
    steps = bdl.Posterior.load(tmp_path).steps
    assert steps == collector.posterior.steps
    assert (len(steps), steps[-1]) == (6, 100)
    assert np.diff(steps, prepend=0).max() <= 2 * 100 / 6


def test_a_run_that_stops_early_still_has_its_share_of_samples():
    model, collector = compiled(), SampleCollector(every=2, max_samples=5)
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: setattr(model, "stop_training", epoch == 5)
    )
    run(model, collector, epochs=1000, callbacks=[stop])
    assert len(collector.posterior) == 5
    assert np.diff([0, *collector.posterior.steps, 60]).max() <= 2 * 60 / 5


def test_a_run_of_unknown_length_that_would_collect_nothing_stops_after_an_epoch():
    model, data = compiled(), problems.of_unknown_length(bdl.batches(X, Y, batch_size=4))
    with pytest.raises(ValueError, match="no sample: it ends at step 40"):
        run(model, SampleCollector(burn_in=50), data=data)
    assert model.optimizer.iterations.numpy() == 10


def test_a_second_fit_carries_on_but_another_run_is_refused():
    model, collector = compiled(), SampleCollector(every=5, max_samples=4)
    run(model, collector, epochs=2)
    run(model, collector, epochs=4, initial_epoch=2)
    assert collector.posterior.steps == [10, 20, 30, 40]
    with pytest.raises(ValueError, match="another run"):
        run(compiled(), collector)


@pytest.mark.parametrize(
    ("learning_rate", "options", "message"),
    [
        (0.1, {"burn_in": 40}, "no sample: it ends at step 40"),
        (0.1, {"every": 50}, "no sample.*at step 50"),
        (bdl.schedules.Cyclical(0.1, steps_per_cycle=100), {}, "no sample.*at step 85"),
        (bdl.schedules.Cyclical(0.1, steps_per_cycle=10, exploration=1), {}, "no sample"),
        (0.1, {"samples_per_cycle": 2}, "Cyclical.*samples_per_cycle=2"),
        (CYCLES, {"samples_per_cycle": 9}, "at most the 8 steps"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_before_training(learning_rate, options, message):
    model = compiled(SGLD(learning_rate, num_data=40))
    with pytest.raises(ValueError, match=message):
        run(model, SampleCollector(**options))
    assert model.optimizer.iterations.numpy() == 0


@pytest.mark.parametrize(
    "bad",
    [
        {"every": 0},
        {"burn_in": -1},
        {"max_samples": 1.5},
        {"likelihood": "mse"},
        {"directory": "gs://bucket"},
    ],
)
def test_bad_arguments(bad):
    [(name, value)] = bad.items()
    with pytest.raises((ValueError, TypeError), match=f"`{name}` must be .*{name}={value!r}"):
        SampleCollector(**bad)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = keras.layers.Dense(3, "sigmoid")

    def call(self, x):
        return self.head(x)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        ("mse", {}, "likelihoods.Normal"),
        (keras.losses.MeanAbsoluteError(), {}, "likelihoods.Laplace"),
        ("binary_crossentropy", {}, "averages over the labels.*likelihoods.Bernoulli"),
        ("binary_crossentropy", {"model": Subclassed}, "averages over the labels"),
        ("binary_crossentropy", {"model": Subclassed, "run_eagerly": True}, "averages over"),
        (keras.losses.CategoricalCrossentropy(label_smoothing=0.1), {}, "likelihoods.Categorical"),
        (keras.losses.CategoricalCrossentropy(reduction="sum"), {}, "likelihoods.Categorical"),
        (bdl.likelihoods.Categorical(), {"loss_weights": 0.5}, "loss_weights=0.5"),
    ],
)
def test_a_loss_that_is_no_likelihood_is_refused_unless_one_is_given(loss, options, message):
    model = compiled(loss=loss, **{k: v() if k == "model" else v for k, v in options.items()})
    data = bdl.batches(X, np.eye(3)[Y], batch_size=20)
    with pytest.raises(ValueError, match=message):
        run(model, SampleCollector(), data=data)
    assert model.optimizer.iterations.numpy() == 0
    collector = SampleCollector(likelihood=bdl.likelihoods.Normal(1.0))
    run(model, collector, data=data, epochs=1)
    assert collector.posterior.predict(X).task == "regression"


def test_a_snapshot_ensemble_takes_any_loss():
    collector = problems.collect(problems.dense(1), X, Y, "mse", optimizer="adam")
    with pytest.raises(ValueError, match="with_likelihood"):
        collector.posterior.predict(X)
    prediction = collector.posterior.with_likelihood(bdl.likelihoods.Normal(1.0)).predict(X)
    np.testing.assert_allclose(
        prediction.mean(), collector.posterior.predict_draws(X).mean(0), atol=1e-6
    )


def test_divergence_stops_the_run_and_keeps_the_earlier_samples(tmp_path):
    model = compiled(SGLD(0.001, num_data=40), bdl.likelihoods.Normal(0.1), problems.dense(1))
    collector = SampleCollector(every=5, directory=tmp_path)
    raise_rate = keras.callbacks.LearningRateScheduler(lambda epoch: 1e12 if epoch else 0.001)
    with pytest.raises(FloatingPointError, match=r"lower `learning_rate`.*2 samples"):
        run(model, collector, callbacks=[raise_rate])
    assert collector.posterior.steps == bdl.Posterior.load(tmp_path).steps == [5, 10]


def test_weights_that_overflow_in_the_sampled_step_are_not_stored():
    model = compiled(SGLD(1e38, num_data=40), bdl.likelihoods.Normal(0.01), problems.dense(1))
    collector = SampleCollector(every=1)
    with pytest.raises(FloatingPointError, match="weights are not finite at step 1"):
        run(model, collector)
    with pytest.raises(ValueError, match="No sample"):
        _ = collector.posterior


def test_a_label_out_of_range_under_xla_stops_the_run():
    with pytest.raises(FloatingPointError, match="label out of range"):
        run(compiled(jit_compile=True), SampleCollector(), data=bdl.batches(X, Y + 1, batch_size=8))


def test_arrays_are_checked():
    model = compiled()
    with pytest.raises(ValueError, match="`x` must be finite"):
        model.fit(np.where(X > 2, np.nan, X), Y, callbacks=[SampleCollector()], verbose=0)


def test_num_data_is_checked_where_the_size_is_known():
    model = compiled(SGLD(0.1, num_data=400))
    with pytest.raises(ValueError, match=r"which is 40 in this `fit`.*num_data=400"):
        run(model, SampleCollector(), epochs=1)
    repeating = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(4)
    with pytest.raises(ValueError, match=r"which is 40 in this `fit`.*num_data=400"):
        run(model, SampleCollector(), epochs=1, data=repeating, steps_per_epoch=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        unknown = problems.of_unknown_length(repeating)
        run(model, SampleCollector(), epochs=1, data=unknown, steps_per_epoch=2)
        run(compiled(), SampleCollector(), epochs=1, steps_per_epoch=2)


def test_rewinding_the_weights_is_pointed_out():
    stopping = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    with pytest.warns(UserWarning, match="restore_best_weights"):
        run(compiled(), SampleCollector(), epochs=1, callbacks=[stopping])


def test_the_callbacks_show_their_settings_and_what_they_hold(tmp_path):
    collector, swag = SampleCollector(every=5, burn_in=2), bdl.callbacks.SWAG(every=4, rank=3)
    run(compiled("sgd"), collector, epochs=1, callbacks=[swag])
    assert repr(collector) == "SampleCollector(every=5, burn_in=2, samples=1)"
    assert repr(swag) == "SWAG(burn_in=0, every=4, rank=3, iterates=2)"
    assert repr(bdl.callbacks.BackupAndRestore(tmp_path)) == f"BackupAndRestore({str(tmp_path)!r})"
    assert repr(bdl.callbacks.KLAnnealing(100, final=0.5)) == "KLAnnealing(100, final=0.5)"
    assert repr(bdl.callbacks.IBLM(X, Y, batch_size=64, seed=1)) == "IBLM(batch_size=64, seed=1)"
