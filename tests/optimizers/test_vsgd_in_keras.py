"""VSGD takes everything that Adam takes. Constant VSGD shares the code that does so."""

import keras
import numpy as np
import pytest

from tests import problems, processes
from tests.backends import tf
from tfp_bdl.optimizers import VSGD, ConstantVSGD

X, Y = problems.classification()
BATCHES = tf.data.Dataset.from_tensor_slices((X, Y)).batch(16)
GRADIENTS = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")


def compiled(optimizer, **options):
    keras.utils.set_random_seed(1)
    model = problems.dense()
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True), **options)
    return model


def train(model, epochs=2):
    problems.fit(model, BATCHES.repeat(epochs))
    return model.get_weights()[0]


def path(optimizer, gradients=GRADIENTS):
    """A weight after each gradient, from a start at 1."""
    weight, values = keras.Variable(np.ones(3, "float32")), []
    optimizer.build([weight])
    step = tf.function(lambda gradient: optimizer.apply([gradient]), autograph=False)
    for gradient in gradients:
        step(gradient)
        values.append(weight.numpy())
    return np.array(values)


@pytest.mark.parametrize("make", [VSGD, ConstantVSGD])
def test_the_defaults_train_a_classifier(make):
    model = compiled(make())
    train(model, epochs=60)
    assert np.mean(np.argmax(model(X), axis=1) == Y) > 0.9


def loss_on_large_targets(optimizer):
    model = keras.Sequential([problems.dense(32, "relu"), keras.layers.Dense(1)])
    model.compile(optimizer, "mse", steps_per_execution=1500)
    y = X @ np.float32([[3], [-6], [1.5], [9]]) + 20
    problems.fit(model, tf.data.Dataset.from_tensor_slices((X, y)).batch(16).repeat(500))
    return np.mean((model(X) - y) ** 2) / np.var(y)


@pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")
@pytest.mark.parametrize("make", [VSGD, ConstantVSGD])
def test_the_defaults_fit_large_targets(make):
    assert loss_on_large_targets(make()) < 1e-3


def test_the_published_rule_diverges_on_large_targets_and_says_so():
    with pytest.warns(RuntimeWarning, match="stopped following.*max_variance_ratio=None"):
        assert loss_on_large_targets(VSGD(max_variance_ratio=None)) > 1


def test_the_default_bound_is_the_priors_ratio_and_a_saved_rule_is_kept():
    assert VSGD(variance_ratio=100).get_config()["max_variance_ratio"] == 100
    published = VSGD(max_variance_ratio=None).get_config()
    assert VSGD.from_config(published).max_variance_ratio is None


def test_the_same_weights_in_fit_and_a_tape_loop_eager_graph_and_xla():
    model = compiled(VSGD())
    weights = [weight.value for weight in model.weights]  # Plain `tf.Variable`s.
    for x, y in BATCHES.repeat(2):
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x))
        model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    for mode in ({"steps_per_execution": 3}, {"run_eagerly": True}, {"jit_compile": True}):
        other = compiled(VSGD(), **mode)
        np.testing.assert_allclose(train(other), model.get_weights()[0], atol=1e-5)
        assert other.jit_compile == mode.get("jit_compile", False)


def test_a_schedule_scales_each_step():
    schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    plain, scheduled = (np.diff(path(VSGD(rate)), axis=0, prepend=1) for rate in (1.0, schedule))
    np.testing.assert_allclose(scheduled, plain * 0.5 ** np.arange(6)[:, None], atol=1e-5)


def test_a_rate_set_after_tracing_takes_effect():
    model = compiled(VSGD())
    before = train(model)
    model.optimizer.learning_rate = 0.0
    np.testing.assert_array_equal(train(model), before)


def test_weight_decay_is_decoupled_comes_first_and_can_be_excluded():
    kernel, bias = (keras.Variable(np.ones(3, "float32"), name=name) for name in ("kernel", "bias"))
    optimizer = VSGD(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    plain, expected = path(VSGD(0.1)), 1
    for gradient, step in zip(GRADIENTS, np.diff(plain, axis=0, prepend=1), strict=True):
        optimizer.apply([tf.constant(gradient)] * 2, [kernel, bias])
        expected = (1 - 0.1 * 0.5) * expected + step
    np.testing.assert_allclose(kernel.numpy(), expected, atol=1e-5)
    np.testing.assert_allclose(bias.numpy(), plain[-1], atol=1e-5)


NORMALISED = 0.1 * GRADIENTS / np.linalg.norm(GRADIENTS, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("option", "seen"),
    [
        ({"clipvalue": 0.1}, GRADIENTS.clip(-0.1, 0.1)),
        ({"clipnorm": 0.1}, NORMALISED),
        ({"global_clipnorm": 0.1}, NORMALISED),
        ({"loss_scale_factor": 128.0}, GRADIENTS / 128),
    ],
)
def test_clipping_and_loss_scaling_act_on_the_gradient(option, seen):
    np.testing.assert_allclose(path(VSGD(**option)), path(VSGD(), seen), atol=1e-6)


def test_accumulated_gradients_count_as_one_step():
    expected = path(VSGD(), GRADIENTS.reshape(3, 2, 3).mean(axis=1))
    np.testing.assert_allclose(path(VSGD(gradient_accumulation_steps=2))[1::2], expected, atol=1e-6)


def test_fit_ends_on_the_moving_average():
    plain = compiled(VSGD())
    kernels = []
    for x, y in BATCHES:
        plain.train_on_batch(x, y)
        kernels.append(plain.get_weights()[0])
    averaged = train(compiled(VSGD(use_ema=True, ema_momentum=0.5)), epochs=1)
    np.testing.assert_allclose(averaged, np.average(kernels, 0, [1, 1, 2]), atol=1e-6)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_stays_near_float32(policy):
    expected = train(compiled(VSGD()))
    keras.config.set_dtype_policy(policy)
    model = compiled(VSGD())
    np.testing.assert_allclose(train(model), expected, atol=3e-3)
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    assert optimizer.gradient_estimate(model.weights[0]).mean.dtype == np.float32


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_embedding_with_repeated_rows_trains_like_a_dense_layer(jit_compile):
    rows, table = np.array([[0, 0, 2], [1, 2, 2]]), GRADIENTS[:4]
    embedding = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(4, 3)])
    dense = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, use_bias=False)])
    for model, batches in ((embedding, rows), (dense, np.eye(4)[rows])):
        model.set_weights([table])
        model.compile(VSGD(), "mse", jit_compile=jit_compile)
        for batch in batches:
            model.train_on_batch(batch, np.eye(3))
    np.testing.assert_allclose(embedding.get_weights(), dense.get_weights(), atol=1e-6)


def test_constraints_missing_gradients_and_overwritten_variables():
    bounded = keras.Variable([0.0])
    bounded.constraint = keras.constraints.NonNeg()
    unused, overwritten = keras.Variable([2.0]), keras.Variable([0.0])
    overwritten.overwrite_with_gradient = True
    optimizer, variables = VSGD(), [bounded, unused, overwritten]
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        optimizer.apply([tf.ones(1), None, tf.constant([5.0])], variables)
    assert [variable.numpy().item() for variable in variables] == [0, 2, 5]
    assert len(optimizer.variables) == 2 + 2 * 3


def unusual_optimizers():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 20)
    options = {
        "prior_strength": 1e-3,
        "variance_ratio": 5,
        "weight_decay": 0.1,
        "epsilon": 0.01,
        "fast_start": False,
        "clipnorm": 0.5,
    }
    return (
        VSGD(schedule, kappa_1=0.6, kappa_2=0.7, max_variance_ratio=5, **options),
        ConstantVSGD(kappa=0.6, **options),
    )


@pytest.mark.slow
def test_a_saved_model_resumes_exactly_in_a_new_process(tmp_path):
    for index, optimizer in enumerate(unusual_optimizers()):
        model = compiled(optimizer)
        model.train_on_batch(X, Y)
        model.save(tmp_path / f"{index}.keras")
        for _ in range(2):
            model.train_on_batch(X, Y)
        np.savez(tmp_path / f"{index}.npz", x=X, y=Y, kernel=model.get_weights()[0])
    result = processes.run_python(RESUME, tmp_path)
    assert result.stdout.split() == ["VSGD", "ConstantVSGD"], result.stderr


RESUME = """
import pathlib, sys
import keras, numpy as np, tfp_bdl
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.keras")):
    model, case = keras.saving.load_model(path, safe_mode=True), np.load(path.with_suffix(".npz"))
    for _ in range(2):
        model.train_on_batch(case["x"], case["y"])
    np.testing.assert_array_equal(model.get_weights()[0], case["kernel"])
    print(type(model.optimizer).__name__)
"""


def test_resuming_from_weights_or_a_checkpoint(tmp_path):
    first, second = compiled(VSGD()), compiled(VSGD())
    first.train_on_batch(X, Y)
    first.save_weights(tmp_path / "a.weights.h5")
    saved = tf.train.Checkpoint(model=first, optimizer=first.optimizer).save(tmp_path / "a")
    first.train_on_batch(X, -Y % 3)
    second.optimizer.build(second.trainable_variables)
    for restore in (
        lambda: second.load_weights(tmp_path / "a.weights.h5"),
        lambda: tf.train.Checkpoint(model=second, optimizer=second.optimizer).restore(saved),
    ):
        restore()
        second.train_on_batch(X, -Y % 3)
        np.testing.assert_array_equal(second.get_weights()[0], first.get_weights()[0])
