"""The principles by which `sample` chooses its settings. No chain is run."""

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import problems
from tests.backends import tf
from tfp_bdl._chain import default_priors
from tfp_bdl._data import Rows
from tfp_bdl._inference.data import read
from tfp_bdl._inference.models import ChainStart, Likeness, start_chains
from tfp_bdl._inference.recipe import Planner
from tfp_bdl._units import trained_weights, work_of_an_example

NORMAL, CATEGORICAL = bdl.likelihoods.Normal(), bdl.likelihoods.Categorical()


def planner(examples, model, likelihood=NORMAL, chains=1):
    x = np.zeros((examples, *model.input_shape[1:]), "float32")
    data = read(x, np.arange(examples), None, None)
    return Planner([model] * chains, data, likelihood)


def choose(examples, model, likelihood=NORMAL, chains=1, **given):
    asked = {"epochs": None, "batch_size": None, "temperature": None} | given
    return planner(examples, model, likelihood, chains).choose(**asked)


def network(width, *more):
    return keras.Sequential([keras.Input((4,)), layers.Dense(width), *more, layers.Dense(3)])


def images(*first):
    body = layers.Conv2D(100, 3), layers.Flatten(), layers.Dense(3)
    return keras.Sequential([keras.Input((8, 8, 3)), *first, *body])


def test_small_data_is_one_batch_unless_the_run_is_short_or_the_model_random():
    assert choose(1000, problems.dense()).sampler.full_batch
    assert choose(1000, problems.dense(), epochs=300).batch_size < 500
    assert not choose(1000, network(4, layers.Dropout(0.1))).sampler.full_batch


def test_a_costlier_model_takes_smaller_batches_and_fewer_steps():
    cheap, costly = (choose(20_000, each) for each in (network(4), network(400, layers.Dense(400))))
    assert cheap.batch_size > costly.batch_size
    assert cheap.steps > costly.steps


def test_work_counts_each_use_of_a_kernel_and_refuses_no_model():
    batch = Rows(np.zeros((2, 8, 8, 3), "float32"))
    assert work_of_an_example(images(), batch).multiplications == 36 * (27 * 100 + 100 * 3)
    ids = keras.Input((5,), dtype="int32")
    text = keras.Sequential([ids, layers.Embedding(99, 2, mask_zero=True), layers.LSTM(3)])
    assert work_of_an_example(text, Rows(np.ones((2, 5), "int32"))).multiplications == 5 * 5 * 12
    whole = layers.Lambda(lambda x: keras.ops.reshape(x, (16, 4)), output_shape=(4,))
    model = keras.Sequential([keras.Input((4,), batch_size=16), whole, layers.Dense(3)])
    assert work_of_an_example(model, Rows(np.zeros((2, 4), "float32"))).multiplications == 15


def test_only_a_classifier_that_is_large_for_its_data_is_cooled_and_more_if_it_augments():
    plain = choose(500, images(), CATEGORICAL).temperature
    assert choose(500, images(layers.RandomFlip()), CATEGORICAL).temperature < plain < 1
    assert choose(500, images(), NORMAL).temperature == 1
    assert choose(500, images(), [CATEGORICAL, NORMAL]).temperature == 1
    for small in problems.dense(), network(4):
        assert choose(5000, small, CATEGORICAL).temperature == 1


def test_only_a_linear_model_counts_each_target_however_the_labels_are_encoded():
    linear = keras.Sequential([keras.Input((50, 40)), layers.Dense(3)])
    deep = keras.Sequential([keras.Input((50, 40)), layers.Dense(2), layers.Dense(3)])
    for tagger, examples, is_cooled in (linear, 2, True), (linear, 10, False), (deep, 100, True):
        for shape in (50,), (50, 1), (50, 3):
            data = read(np.zeros((examples, 50, 40)), np.zeros((examples, *shape)), None, None)
            assert Planner([tagger], data, CATEGORICAL).is_cooled(None) == is_cooled


@pytest.mark.parametrize(("dropout", "is_cold"), [(0.0, False), (0.2, True)])
def test_a_recurrent_layer_is_random_only_if_it_drops_something(dropout, is_cold):
    cell = layers.LSTM(16, dropout=dropout)
    model = keras.Sequential([keras.Input((5, 2)), cell, layers.Dense(3)])
    assert (choose(100, model, CATEGORICAL).temperature < 0.3) == is_cold


def test_chains_from_different_trained_weights_have_their_own_centres():
    def trained(size):
        (model := problems.dense()).set_weights([np.full((4, 3), size), np.arange(3) * size])
        return model

    def priors_of(model):
        kind = {"is_cooled": False, "classifies": True}
        return default_priors(model.trainable_weights, 100, trained_weights(model), **kind)

    models, batch = [trained(1.0), trained(2.0)], Rows(np.zeros((2, 4), "float32"))
    starts = start_chains(
        ChainStart.of(models[0], priors_of, 0), models, [0, 1], priors_of, Likeness(models, batch)
    )
    assert [start.priors[0].loc.mean() for start in starts] == [1, 2]


def test_a_tall_linear_model_alone_gets_control_variates():
    assert choose(100_000, problems.dense()).has_control_variates
    assert not choose(100_000, network(4)).has_control_variates


def reloaded(model):
    """As after saving and loading, the initializers have new seeds."""
    copy = type(model).from_config(model.get_config())
    copy.set_weights(model.get_weights())
    return copy


def trained_names(model):
    found = trained_weights(model)
    return [variable.name for variable in model.trainable_weights if id(variable) in found]


def step(variables):
    for variable in variables:
        variable.assign(variable + np.random.default_rng(0).normal(0, 0.01, variable.shape))


def test_no_untrained_model_counts_as_trained():
    ids = keras.Input((5,), dtype="int32")
    x = layers.LSTM(8, return_sequences=True)(layers.Embedding(50, 8)(ids))
    x = layers.BatchNormalization()(layers.MultiHeadAttention(2, 4)(x, x))
    x = layers.Dense(8, use_bias=False, kernel_initializer="identity")(x)
    model = keras.Model(ids, layers.Dense(3)(x))
    model(np.ones((2, 5), "int32"), training=True)
    assert trained_names(model) == trained_names(reloaded(model)) == []
    model.layers[-1].bias.assign([-3.0, 0.0, 1.0])
    assert trained_names(model) == []
    step(model.trainable_weights)
    assert len(trained_names(reloaded(model))) == len(model.trainable_weights)


def test_pretrained_parts_count_as_trained_and_new_ones_do_not():
    table = np.random.default_rng(0).normal(size=(50, 8))
    for given in (
        {"weights": [table]},
        {"embeddings_initializer": keras.initializers.Constant(table)},
    ):
        parts = keras.Input((), dtype="int32"), layers.Embedding(50, 8, **given), layers.Dense(3)
        assert trained_names(keras.Sequential(parts)) == ["embeddings"]
    unbiased = keras.Sequential([keras.Input((4,)), layers.Dense(8, use_bias=False)])
    step(unbiased.weights)
    assert trained_names(unbiased) == ["kernel"]
    step((adapted := problems.dense()).weights)
    adapted.layers[0].enable_lora(2)
    assert trained_names(adapted) == ["bias"]


def test_trained_weights_are_the_centre_and_a_regularizer_needs_no_other_prior():
    model = network(8, layers.Dense(8, kernel_regularizer="l2"))
    step(model.layers[0].weights)
    kernel, bias, regularized, _, new, _ = default_priors(
        model.trainable_weights, 100, trained_weights(model), is_cooled=False, classifies=False
    )
    np.testing.assert_equal([kernel.loc, bias.loc], model.layers[0].get_weights())
    assert (regularized, type(new), new.loc) == (None, bdl.priors.Hierarchical, 0)


def test_the_draws_span_the_sampling_stage_and_are_bounded():
    recipe = choose(1000, problems.dense())
    assert (len(recipe.draw_steps), recipe.draw_steps[-1]) == (100, recipe.steps)
    assert recipe.draw_steps[0] < recipe.steps / 2
    assert np.ptp(np.diff(recipe.draw_steps)) <= 1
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
