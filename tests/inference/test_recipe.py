"""The choices that docs/sample.md states. No chain is run."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems
from tests.backends import tf
from tfp_bdl._inference.data import read
from tfp_bdl._inference.recipe import choose as choose_recipe
from tfp_bdl._inference.recipe import priors_for

NORMAL, CATEGORICAL = bdl.likelihoods.Normal(), bdl.likelihoods.Categorical()


def choose(examples, model, likelihood=NORMAL, chains=1, **given):
    data = read(np.zeros(examples), np.zeros(examples), None, None)
    asked = {"epochs": None, "batch_size": None, "temperature": None} | given
    return choose_recipe([model] * chains, data, likelihood, **asked)


def test_small_data_is_one_batch_unless_the_run_is_short_or_the_model_random():
    recipe = choose(1000, problems.dense())
    assert (recipe.batch_size, recipe.epochs, recipe.sampler.full_batch) == (1000, 12_000, True)
    assert choose(1000, problems.dense(), epochs=300).batch_size == 100
    dropping = keras.Sequential([problems.dense(), keras.layers.Dropout(0.1)])
    assert not choose(1000, dropping).sampler.full_batch


def test_a_small_network_takes_the_large_batches_that_cost_it_little():
    assert choose(10_240, problems.dense()).batch_size == 1024
    assert choose(10_240, problems.dense(100, inputs=100)).batch_size == 128


def test_only_an_image_classifier_that_is_large_for_its_data_is_cooled():
    images = keras.Sequential([keras.Input((8, 8, 11)), keras.layers.Conv2D(100, 3)])
    assert choose(20_000, images, CATEGORICAL).temperature == 0.2
    assert choose(100_000, images, CATEGORICAL).temperature == 1
    assert choose(10_000, images, NORMAL).temperature == 1
    assert choose(10_000, images, [CATEGORICAL, NORMAL]).temperature == 1
    text = keras.Input((8,), dtype="int32"), keras.layers.Embedding(500, 20)
    for other in (
        problems.dense(100, inputs=100),
        keras.Sequential([*text, keras.layers.Conv1D(100, 3)]),
    ):
        assert choose(1000, other, CATEGORICAL).temperature == 1


def test_the_prior_narrows_a_classifiers_kernels_and_infers_a_regressions_first():
    layers = keras.layers.Embedding(5000, 100), keras.layers.Dense(4), keras.layers.Dense(2)
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
    assert [prior.scale for prior in priors_for(model, CATEGORICAL)] == [1, 0.4, 1, 0.4, 1]
    kinds = [type(prior).__name__ for prior in priors_for(model, NORMAL)]
    assert kinds == ["Normal", "Hierarchical", "Normal", "Normal", "Normal"]


def test_the_draws_span_the_sampling_stage_and_are_bounded():
    steps = choose(1000, problems.dense()).draw_steps
    assert (len(steps), steps[-1]) == (100, 12_000)
    assert steps[0] < 6000
    assert np.ptp(np.diff(steps)) <= 1
    four_mebibytes = problems.dense(1024, inputs=1023)
    assert len(choose(1000, four_mebibytes, chains=64).draw_steps) == 4


def test_a_dataset_is_counted_and_a_fixed_order_is_refused():
    pairs = tf.data.Dataset.range(50).map(lambda i: (i, i))
    data = read(pairs.shuffle(50).batch(16), None, None, None)
    assert (data.size, data.batch_size, data.steps_per_epoch(16)) == (50, 16, 4)
    with pytest.raises(ValueError, match="one order in every epoch"):
        read(pairs.batch(16), None, None, None)


def test_the_summary_names_the_cure_for_raw_features():
    posterior = bdl.Posterior.from_model(problems.dense(), num_draws=1, likelihood=CATEGORICAL)
    summary = bdl.diagnostics.summary(posterior, 100 * problems.classification()[0])
    assert "Standardise them" in " ".join(str(summary).split())
    assert [finding.kind for finding in summary.findings] == ["scale"]
