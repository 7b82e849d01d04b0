"""`sample` on a task with a preprocessor, and on batches of joined graphs."""

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import graphs, posteriors, tasks
from tfp_bdl._data import Rows
from tfp_bdl._inference.pilots import _first_of_the_best

pytestmark = pytest.mark.filterwarnings("ignore:Each chain")
CLASSES = bdl.likelihoods.Categorical()
SHORT = {"chains": 1, "epochs": 20, "batch_size": 6, "seed": 0, "verbose": 0}


class Scores(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.last = logs


@pytest.mark.parametrize("make", [tasks.texts, tasks.pixels])
def test_the_draws_are_those_of_the_preprocessed_data(make):
    task, x, y = make()
    found, logs = [], []
    for model, *data in (task, x, y), (task.backbone, *task.preprocess_samples(x, y)):
        options = {"validation_data": tuple(data), "callbacks": [scores := Scores()]}
        options |= SHORT | {"epochs": 7, "batch_size": 2}  # Each epoch's validation is slow.
        posterior = bdl.sample(model, *data, likelihood=CLASSES, temperature=1, **options)
        found.append(posterior.predict_draws(data[0]))
        logs.append(scores.last)
    np.testing.assert_allclose(*found, rtol=1e-2, atol=1e-2)
    assert logs[0]["val_loss"] == pytest.approx(logs[1]["val_loss"], 1e-2)


def test_batch_norm_is_measured_after_the_preprocessor_and_a_summary_runs():
    def make():
        return tasks.images(hidden=[layers.BatchNormalization()])[0]

    options = SHORT | {"chains": 2, "likelihood": CLASSES}
    posterior = bdl.sample(make, tasks.IMAGES, tasks.LABELS, **options)
    tasks.assert_has_own_statistics(make(), posterior)
    report = bdl.diagnostics.summary(posterior, tasks.IMAGES)
    assert "scale" not in [finding.kind for finding in report.findings]


def test_what_a_preprocessor_gives_is_standardised_and_the_served_model_takes_raw_inputs():
    def make():
        backbone = tasks.image_backbone(layers.Flatten(), layers.Dense(1))
        return tasks.Task(backbone, tasks.Converter(1.0))

    x, y = tasks.IMAGES, 5000 + 100.0 * tasks.LABELS
    posterior = bdl.sample(make, x, y, likelihood=bdl.likelihoods.Normal(50.0), **SHORT)
    assert posterior.settings["standardized"] == ["x", "y"]
    prediction = posterior.predict(x)
    assert abs(prediction.mean().mean() - y.mean()) < 100
    served = posterior.as_model()(x)
    np.testing.assert_allclose(served["high"], posteriors.summaries(prediction)["high"], 1e-4)
    (task := make()).set_weights(posterior.get_weights(-1))
    np.testing.assert_allclose(task.predict(x), posterior.predict_draws(x)[-1], 1e-4)


def test_joined_graphs_count_once_each_and_their_targets_are_standardised(capsys):
    class Prices(graphs.Dataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x, 5000 + 100 * y

    options = SHORT | {"batch_size": None, "chains": 2, "verbose": 1}
    noise = bdl.likelihoods.Normal(50.0)
    posterior = bdl.sample(graphs.Pooling, Prices(), likelihood=noise, **options)
    assert posterior.settings["num_data"] == len(graphs.Y)
    assert posterior.settings["standardized"] == ["y"]
    assert posterior.evaluate(Prices())["rmse"] < 150
    assert "R-hat" in capsys.readouterr().out


def test_held_out_graphs_can_choose_a_temperature():
    posterior = posteriors.perturbed(graphs.network(), bdl.likelihoods.Bernoulli(), 2)
    held_out = Rows(iter(graphs.BATCHES * 3))
    worse = posteriors.perturbed(graphs.network(), bdl.likelihoods.Bernoulli(), 1, scale=30.0)
    assert _first_of_the_best([worse, posterior], 2, held_out) == 1


def test_large_features_of_joined_graphs_are_not_sampled_as_they_are():
    class Large(graphs.Dataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x | {"nodes": 1e4 * x["nodes"]}, y

    with pytest.raises(ValueError, match="cannot be standardised"):
        bdl.sample(graphs.Pooling, Large(), likelihood=bdl.likelihoods.Normal(1.0), verbose=0)
