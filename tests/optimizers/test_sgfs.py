import keras
import numpy as np
import pytest
import tensorflow as tf

import tfp_bdl as bdl
from tests import chains, problems
from tfp_bdl.optimizers import SGFS
from tfp_bdl.optimizers._sgfs import example_gradients


@pytest.mark.filterwarnings("ignore:`num_data` should be")  # The dataset holds all the epochs.
def test_fit_finds_the_posterior_from_far_away_on_shuffled_epochs():
    """Without the noise that is held for an epoch, the variances would be about half."""
    problem = chains.Regression(500, dtype="float32")
    start = keras.initializers.Constant(100.0)
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer=start)])
    optimizer = SGFS(num_data=500, prior=bdl.priors.Normal(3.0), alpha=0.0, diagonal=False, seed=0)
    model.compile(optimizer, bdl.likelihoods.Normal(1.0), jit_compile=True, steps_per_execution=7)
    collector = bdl.callbacks.SampleCollector(every=7)
    # The order of `bdl.batches`, without its cost for each of 1,400 short epochs.
    rows = np.random.default_rng(0).permuted(np.tile(np.arange(500), (1400, 1)), axis=1)
    data = tf.data.Dataset.from_tensor_slices(tuple(a[rows.reshape(-1, 100)] for a in problem.data))
    problems.fit(SGFS.prepare(model), data, callbacks=[collector])
    assert collector.posterior.steps[0] == 1001
    problem.assert_matches(problems.weight_draws(collector.posterior), variance=0.15)


def test_examples_gradients_equal_those_taken_one_at_a_time():
    """With an embedding, a mask, weights, and a softmax head that feeds another."""
    tokens = keras.Input((3,), dtype="int32")
    hidden = keras.layers.Embedding(4, 2, mask_zero=True)(tokens)
    tags = keras.layers.Dense(1)(hidden)
    label = keras.layers.Dense(2, "softmax")(keras.layers.GlobalAveragePooling1D()(tags))
    model = keras.Model(tokens, [tags, label])
    model.compile(loss=[bdl.likelihoods.Normal(1.0), "sparse_categorical_crossentropy"])
    x, weights = tf.constant([[1, 1, 0], [2, 3, 1], [3, 0, 0]]), tf.constant([1.0, 2.0, 0.5])
    data = (x, (tf.ones((3, 3, 1)), tf.constant([0, 1, 1])), weights)
    together = tf.function(lambda: example_gradients(model, data), autograph=False)()
    for row in range(3):
        x, y, weight = tf.nest.map_structure(lambda t, row=row: t[row : row + 1], data)
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x), weight)
        for stack, alone in zip(together, tape.gradient(loss, model.weights), strict=True):
            np.testing.assert_allclose(stack[row], tf.convert_to_tensor(alone), atol=1e-5)


@pytest.mark.parametrize("kind", ["recurrent", "convolutional"])
def test_examples_gradients_add_up_to_the_batchs(kind):
    layer = keras.layers.LSTM(2) if kind == "recurrent" else keras.layers.Conv1D(2, 3)
    model = keras.Sequential([keras.Input((3, 2)), layer, keras.layers.Flatten()])
    model.compile(loss=bdl.likelihoods.Categorical())
    x, y = keras.random.normal((4, 3, 2)), tf.constant([0, 1, 1, 0])
    stacks = tf.function(lambda: example_gradients(model, (x, y)), autograph=False)()
    with tf.GradientTape() as tape:
        loss = model.compute_loss(x, y, model(x))
    for stack, mean in zip(stacks, tape.gradient(loss, model.trainable_weights), strict=True):
        np.testing.assert_allclose(np.mean(stack, 0), mean, atol=1e-5)


def test_fit_warns_of_steps_that_overshoot():
    y = np.random.default_rng(0).normal(0, 0.01, (20, 1)).astype("float32")
    model = SGFS.prepare(problems.Constant(1))
    model.compile(SGFS(num_data=20, alpha=1.0, adaptation_steps=0), bdl.likelihoods.Normal(1.0))
    with pytest.warns(UserWarning, match="overshoot"):
        problems.fit(model, tf.data.Dataset.from_tensors((y, y)).repeat(30))


def test_five_and_five_steps_across_a_file_equal_ten(tmp_path):
    x, y = problems.classification(41)
    batches = list(bdl.batches(x, y, batch_size=20, seed=0).repeat().take(10))  # Some of one row.
    model = SGFS.prepare(problems.dense())
    model.compile(SGFS(num_data=41, alpha=2.0, adaptation_steps=3), bdl.likelihoods.Categorical())
    for step, batch in enumerate(batches):
        if step == 5:
            model.save(tmp_path / "model.keras")
        model.train_on_batch(*batch)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=r"SGFS.prepare\(model\)"):
        loaded.train_on_batch(*batches[5])
    SGFS.prepare(loaded)
    for batch in batches[5:]:
        loaded.train_on_batch(*batch)
    assert loaded.optimizer.alpha == pytest.approx(2)
    assert np.isfinite(model(x)).all()
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-5)


def test_a_regularizer_is_the_same_prior_and_a_tape_loop_the_same_step():
    x, y = problems.classification(20)
    likelihood, options = bdl.likelihoods.Categorical(), {"num_data": 20, "alpha": 1.0, "seed": 0}
    layer = keras.layers.Dense(3, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.1))
    model = SGFS.prepare(keras.Sequential([keras.Input((4,)), layer]))
    weights = tf.Variable(model.get_weights()[0])
    model.compile(SGFS(prior=None, **options), likelihood, run_eagerly=True)
    model.train_on_batch(x, y)
    optimizer = SGFS(prior=bdl.priors.Normal(0.5), **options)
    with tf.GradientTape() as tape:
        losses = likelihood.call(y, x @ weights)
    gradients = tape.jacobian(losses, weights)
    optimizer.observe([gradients])
    optimizer.apply([tf.reduce_mean(gradients, 0)], [weights])
    np.testing.assert_allclose(weights, model.get_weights()[0], atol=1e-5)


def test_loss_scaling_leaves_the_step_as_it_is():
    x, y = problems.classification(20)
    ends = []
    for name in ("float32", "mixed_float16"):
        keras.config.set_dtype_policy(name)
        layer = keras.layers.Dense(3, kernel_initializer="zeros")
        model = SGFS.prepare(keras.Sequential([keras.Input((4,)), layer]))
        model.compile(
            SGFS(num_data=20, alpha=1.0, adaptation_steps=0, seed=0), bdl.likelihoods.Categorical()
        )
        model.train_on_batch(x, y)
        ends.append(model.get_weights()[0])
    assert np.abs(ends[0]).max() > 0.3
    np.testing.assert_allclose(*ends, atol=0.03)


@pytest.mark.parametrize(
    "layer", [keras.layers.BatchNormalization, lambda: keras.layers.Dropout(0.5)]
)
def test_coupled_or_random_examples_are_refused_but_not_under_another_optimizer(layer):
    model = SGFS.prepare(keras.Sequential([keras.Input((4,)), layer(), keras.layers.Dense(3)]))
    model.compile(SGFS(num_data=48, alpha=1.0), bdl.likelihoods.Categorical())
    with pytest.raises(ValueError, match="fixed function of the weights"):
        model.train_on_batch(*problems.classification())
    model.compile("sgd", bdl.likelihoods.Categorical())
    assert model.train_on_batch(*problems.classification()) > 0


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"diagonal=True.*2500 dimensions"):
        SGFS(num_data=5, alpha=1.0, diagonal=False).build(problems.dense(500).weights)
    for name in ("learning_rate", "temperature", "weight_decay"):
        with pytest.raises(ValueError, match=f"`{name}` must be unset"):
            SGFS(num_data=5, alpha=1.0, **{name: 0.5})
    with pytest.raises(ValueError, match="1 for SGFS"):
        SGFS(num_data=5, alpha=1.0).temperature = 0.5
