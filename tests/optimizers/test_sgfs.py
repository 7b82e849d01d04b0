import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import chains, methods, problems
from tests.releases import cases
from tfp_bdl._backend import autodiff, compiling, ops
from tfp_bdl._keras import Substitution, apply
from tfp_bdl.optimizers import SGFS
from tfp_bdl.optimizers._example_gradients import example_gradients


def traced_example_gradients(model, data):
    def run():
        with Substitution():  # On JAX a trace must not assign the loss's own metrics.
            return example_gradients(model, data)

    return compiling.jit(run)()


def batch_gradient_fn(model):
    def gradient(x, y, sample_weight=None):
        def loss(copy):
            return copy.compute_loss(x, y, copy(x), sample_weight)

        values = [ops.identity(variable.value) for variable in model.weights]
        return autodiff.gradient(lambda at: apply(model, model.weights, at, loss).outputs, values)

    return compiling.jit(gradient)


@pytest.mark.filterwarnings("ignore:`num_data` should be")  # The dataset holds all the epochs.
@pytest.mark.parametrize(
    ("correlation", "options"),
    [(0.8, {"alpha": 0.0, "diagonal": False}), (0.0, {"alpha": 1.0, "diagonal": True})],
    ids=["full", "diagonal"],
)
def test_fit_finds_the_posterior_from_far_away_on_shuffled_epochs(correlation, options):
    """Without the noise that is held for an epoch, the variances at alpha 0 would be about half."""
    problem = chains.Regression(500, correlation=correlation, dtype="float32")
    start = keras.initializers.Constant(100.0)
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer=start)])
    optimizer = SGFS(num_data=500, prior=bdl.priors.Normal(3.0), seed=0, **options)
    model.compile(optimizer, bdl.likelihoods.Normal(1.0), jit_compile=True, steps_per_execution=7)
    collector = bdl.callbacks.SampleCollector(every=7)
    # The order of `bdl.batches`, without its cost for each of 2,100 short epochs.
    rows = np.random.default_rng(0).permuted(np.tile(np.arange(500), (2100, 1)), axis=1)
    data = zip(*(column[rows.reshape(-1, 100)] for column in problem.data), strict=True)
    batches = (batch for batch in data)
    problems.fit(SGFS.prepare(model), batches, steps_per_epoch=10_500, callbacks=[collector])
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
    x, weights = np.int32([[1, 1, 0], [2, 3, 1], [3, 0, 0]]), np.float32([1, 2, 0.5])
    data = (x, (np.ones((3, 3, 1), "float32"), np.int32([0, 1, 1])), weights)
    data = keras.tree.map_structure(ops.on_device, data)
    model.test_on_batch(*data)  # It builds the loss, as `fit` does before its first step.
    together = traced_example_gradients(model, data)
    batch_gradient = batch_gradient_fn(model)
    for row in range(3):
        example = keras.tree.map_structure(lambda t, row=row: t[row : row + 1], data)
        for stack, alone in zip(together, batch_gradient(*example), strict=True):
            np.testing.assert_allclose(stack[row], alone, atol=1e-5)


@pytest.mark.parametrize("kind", ["recurrent", "convolutional"])
def test_examples_gradients_add_up_to_the_batchs(kind):
    layer = keras.layers.LSTM(2) if kind == "recurrent" else keras.layers.Conv1D(2, 3)
    model = keras.Sequential([keras.Input((3, 2)), layer, keras.layers.Flatten()])
    model.compile(loss=bdl.likelihoods.Categorical())
    x, y = keras.random.normal((4, 3, 2)), ops.on_device(np.int32([0, 1, 1, 0]))
    stacks = traced_example_gradients(model, (x, y))
    for stack, mean in zip(stacks, batch_gradient_fn(model)(x, y), strict=True):
        np.testing.assert_allclose(np.mean(stack, 0), mean, atol=1e-5)


def test_an_output_of_labels_is_passed_over():
    inputs = keras.Input((4,))
    logits = keras.layers.Dense(3)(inputs)
    model = keras.Model(inputs, {"label": keras.ops.argmax(logits, -1), "logits": logits})
    model.compile(loss={"logits": bdl.likelihoods.Categorical()})
    x, y = map(ops.on_device, problems.classification(5))
    stacks = traced_example_gradients(model, (x, {"logits": y}))
    expected = keras.ops.softmax(model(x)["logits"]) - np.eye(3, dtype="float32")[np.asarray(y)]
    np.testing.assert_allclose(stacks[1], expected, atol=1e-5)


def test_fit_warns_of_steps_that_overshoot():
    y = np.random.default_rng(0).normal(0, 0.01, (20, 1)).astype("float32")
    model = SGFS.prepare(problems.Constant(1))
    model.compile(SGFS(num_data=20, alpha=1.0, adaptation_steps=0), bdl.likelihoods.Normal(1.0))
    with pytest.warns(UserWarning, match="overshoot"):
        problems.fit(model, problems.one_batch(y, y).repeat(30))


def test_five_and_five_steps_across_a_file_equal_ten(tmp_path):
    x, y = problems.classification(41)
    batches = [
        (x[i : i + 20], y[i : i + 20]) for i in np.resize([0, 20, 40], 10)
    ]  # Some of one row.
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


@pytest.mark.filterwarnings("ignore::tfp_bdl.BayesWarning")  # The chain is far too short.
def test_an_interrupted_fit_on_arrays_carries_on_from_its_backup(tmp_path):
    def die(epoch, _):
        if epoch == 2:
            raise cases.Killed

    def run(folder, *extra):
        keras.utils.set_random_seed(0)
        model = methods.compiled(methods.OPTIMIZERS["SGFS-full"]())
        collector = bdl.callbacks.SampleCollector(every=1, directory=folder / "samples")
        callbacks = [bdl.callbacks.BackupAndRestore(str(folder / "backup")), *extra, collector]
        model.fit(methods.X, methods.Y, batch_size=8, epochs=4, callbacks=callbacks, verbose=0)
        return methods.all_weights(collector.posterior)

    with pytest.raises(cases.Killed):
        run(tmp_path / "killed", keras.callbacks.LambdaCallback(on_epoch_begin=die))
    resumed = run(tmp_path / "killed")
    assert len(resumed) == 10
    np.testing.assert_array_equal(resumed, run(tmp_path / "whole"))


@pytest.mark.slow
@pytest.mark.skipif(problems.IS_OLD_KERAS, reason="written by Keras 3.16")
@pytest.mark.parametrize(
    "path", sorted(cases.HERE.glob("*/models/SGFS*.keras")), ids=lambda p: f"{p.parts[-3]}-{p.stem}"
)
def test_a_released_model_trains_on_to_its_recorded_weights_on_either_backend(path):
    """JAX shuffles differently, so these bits are the rows of each recorded epoch's first batch."""
    model = SGFS.prepare(keras.saving.load_model(path))
    for bits in (0xE0ECD1, 0x165F23, 0xC2F645, 0x181D5F, 0xCBE087, 0xB89734):
        is_first = (bits >> np.arange(cases.SIZE)) % 2 == 1
        for rows in (is_first, ~is_first):
            model.train_on_batch(cases.X[rows], cases.Y[rows])
    with np.load(path.with_suffix(".npz")) as recorded:
        np.testing.assert_allclose(cases.flat(model.get_weights()), recorded["weights"], 2e-4, 2e-5)


def test_a_regularizer_is_the_same_prior_and_a_loop_of_ones_own_the_same_step():
    x, y = problems.classification(20)
    likelihood, options = bdl.likelihoods.Categorical(), {"num_data": 20, "alpha": 1.0, "seed": 0}
    layer = keras.layers.Dense(3, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.1))
    model = SGFS.prepare(keras.Sequential([keras.Input((4,)), layer]))
    weights = keras.Variable(model.get_weights()[0])
    model.compile(SGFS(prior=None, **options), likelihood, run_eagerly=True)
    model.train_on_batch(x, y)
    optimizer = SGFS(prior=bdl.priors.Normal(0.5), **options)
    errors = np.asarray(keras.ops.softmax(x @ weights.numpy())) - np.eye(3, dtype="float32")[y]
    gradients = ops.on_device(x[:, :, np.newaxis] * errors[:, np.newaxis])
    optimizer.observe([gradients])
    optimizer.apply([ops.mean(gradients, 0)], [weights])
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
        model.fit(*problems.classification(), verbose=0)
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
