"""What people do with Keras by habit works, or is explained before it costs a run."""

import keras
import numpy as np
import pytest
from keras.callbacks import EarlyStopping, LearningRateScheduler, ReduceLROnPlateau

import tfp_bdl as bdl
from tests import methods, problems
from tests.backends import tf
from tests.methods import SIZE, X, Y
from tfp_bdl.callbacks import SampleCollector

pytestmark = [
    pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning"),
    pytest.mark.filterwarnings("ignore:`fit` on arrays"),
]
LIKELIHOOD = bdl.likelihoods.Categorical()


def sgld(rate=0.01, num_data=SIZE):
    return bdl.optimizers.SGLD(rate, num_data=num_data)


def run(model, *callbacks, data=None, **options):
    collector = SampleCollector()
    data = bdl.batches(X, Y, batch_size=6) if data is None else data
    problems.fit(model, data, callbacks=[collector, *callbacks], **options)
    return collector.posterior


def around(layer, model_type, optimizer):
    inputs = keras.Input((4,))
    model = model_type(inputs, layer(inputs))
    model.compile(optimizer, LIKELIHOOD)
    return model


class OwnStep(keras.Model):
    """It updates every metric by hand, and gives the loss's no count of examples."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            outputs = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=outputs)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, outputs]))
        return {metric.name: metric.result() for metric in self.metrics}


def test_a_train_step_of_ones_own():
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(6)
    posterior = run(around(keras.layers.Dense(3), OwnStep, sgld()), data=data)
    assert posterior.settings["batch_size"] == 6
    model = around(bdl.layers.MeanFieldDense(3, num_data=SIZE), OwnStep, "sgd")
    logs = problems.fit(model, data).history
    assert logs["loss"][0] == pytest.approx(logs["nll"][0] + logs["kl"][0], rel=1e-4)


def test_early_stopping_is_pointed_out_if_it_could_come_before_the_first_sample():
    cycles = bdl.schedules.Cyclical(0.01, steps_per_cycle=20)
    model = methods.compiled(sgld(cycles))
    with pytest.raises(bdl.BayesWarning, match="after epoch 3, but the first sample is 17"):
        run(model, EarlyStopping("loss", patience=2), epochs=5)
    assert model.optimizer.iterations.numpy() == 0
    assert len(run(model, EarlyStopping("loss", patience=4), epochs=5)) == 4


def test_callbacks_that_set_the_rate():
    plateau = ReduceLROnPlateau("loss", patience=0, min_delta=1e9)
    scheduled, constant = methods.compiled(sgld(methods.CYCLES)), methods.compiled(sgld())
    with pytest.warns(bdl.BayesWarning, match="will do nothing"):
        assert run(scheduled, plateau, epochs=3).steps[-1] == 12
    with pytest.raises(ValueError, match="cannot set the rate"):
        run(scheduled, LearningRateScheduler(lambda epoch: 0.1))
    with pytest.warns(bdl.BayesWarning, match="shrink its steps"):
        assert run(constant, plateau, epochs=3).step_sizes[-1] < 0.002


def test_class_weights_are_explained_and_draw_no_false_advice(tmp_path):
    with pytest.warns(bdl.BayesWarning, match="not calibrated"):
        run(methods.compiled(sgld()), class_weight={0: 1, 1: 9, 2: 1}).save(tmp_path)
    summary = bdl.diagnostics.summary(bdl.Posterior.load(tmp_path), X, training_data=(X, Y))
    assert "configurational_temperature" not in summary.statistics
    assert any("class or sample weights" in reason for reason in summary.unchecked)


def test_a_mean_over_the_weights_is_refused():
    model, options = problems.dense(), {"from_logits": True, "reduction": "mean_with_sample_weight"}
    model.compile(sgld(), keras.losses.SparseCategoricalCrossentropy(**options))
    assert len(run(model)) == 1
    with pytest.raises(ValueError, match="total weight"):
        run(model, data=tf.data.Dataset.from_tensors((X, Y, np.full(SIZE, 3.0))))


@pytest.mark.parametrize("route", ["fit", "sample", "sample through fit"])
def test_an_added_loss_is_announced(route):
    model = methods.compiled(sgld(), [keras.layers.ActivityRegularization(l2=0.5)])
    options = {"chains": 1, "epochs": 2000, "verbose": 0}
    routes = {
        "fit": lambda: run(model),
        "sample": lambda: bdl.sample(model, X, Y, **options),
        "sample through fit": lambda: bdl.sample(model, bdl.batches(X, Y, batch_size=6), **options),
    }
    with pytest.raises(bdl.BayesWarning, match="activity regularizer"):
        routes[route]()


def test_a_cycles_samples_move_to_the_ends_of_calls():
    cycles = bdl.schedules.Cyclical(0.01, steps_per_cycle=46, exploration=0.5)
    model = methods.compiled(sgld(cycles), steps_per_execution=5)
    data = bdl.batches(X, Y, batch_size=6).repeat()
    assert run(model, data=data, steps_per_epoch=95).steps == [25, 35, 40, 45, 75, 80, 85, 90]


def test_chains_with_one_seed_do_not_count_as_independent():
    model = methods.compiled(sgld(0.2))
    first, second = (run(keras.models.clone_model(model), epochs=8) for _ in range(2))
    with pytest.warns(bdl.BayesWarning, match="2 of the chains share a seed"):
        merged = first.merge(second)
    both, one = (bdl.diagnostics.summary(each, X) for each in (merged, first))
    assert both.findings[0].kind == "seed"
    size = "effective_sample_size"
    assert both.statistics[size] == pytest.approx(one.statistics[size])
    assert len(run(model, epochs=2).merge(run(model, epochs=2))) == 4  # One chain, carried on.
