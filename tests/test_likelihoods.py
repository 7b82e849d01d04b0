import keras
import numpy as np
import pytest
from scipy import special, stats

from tests import problems
from tests.backends import tf, tfd
from tfp_bdl import likelihoods

rng = np.random.default_rng(0)
OUTPUTS = rng.normal(size=(5, 3, 4)).astype("float32")
REAL = rng.normal(size=OUTPUTS.shape)
COUNTS = rng.integers(4, size=OUTPUTS.shape)
LABELS = COUNTS[..., 0]
SCALES = np.logaddexp(0, OUTPUTS[..., 2:])
LABEL_LOG_PROBS = np.take_along_axis(special.log_softmax(OUTPUTS, -1), LABELS[..., None], -1)


class Robust(likelihoods.Likelihood):
    def __init__(self, df):
        super().__init__()
        self.df = df

    def distribution(self, outputs):
        return tfd.Independent(tfd.StudentT(self.df, outputs, 1.0), 1)


@pytest.mark.parametrize(
    ("likelihood", "y", "log_probs"),
    [
        (likelihoods.Categorical(), LABELS, LABEL_LOG_PROBS),
        (likelihoods.Categorical(), LABELS[..., None].astype(float), LABEL_LOG_PROBS),
        (likelihoods.Categorical(), np.eye(4, dtype=bool)[LABELS], LABEL_LOG_PROBS),
        (likelihoods.Bernoulli(), REAL > 0, special.log_expit(np.sign(REAL) * OUTPUTS)),
        (likelihoods.Normal(0.5), REAL, stats.norm.logpdf(REAL, OUTPUTS, 0.5)),
        (
            likelihoods.Normal(),
            REAL[..., :2],
            stats.norm.logpdf(REAL[..., :2], OUTPUTS[..., :2], SCALES),
        ),
        (likelihoods.StudentT(2, df=5), REAL, stats.t.logpdf(REAL, 5, OUTPUTS, 2)),
        (likelihoods.Laplace(2), REAL, stats.laplace.logpdf(REAL, OUTPUTS, 2)),
        (likelihoods.Poisson(), COUNTS, stats.poisson.logpmf(COUNTS, np.exp(OUTPUTS))),
        (Robust(4.0), REAL, stats.t.logpdf(REAL, 4, OUTPUTS)),
    ],
)
def test_loss_is_the_mean_of_sums_over_outputs(likelihood, y, log_probs):
    likelihood = type(likelihood).from_config(likelihood.get_config())
    per_example = -log_probs.sum(axis=(1, 2))
    np.testing.assert_allclose(likelihood(y, OUTPUTS), per_example.mean(), rtol=1e-5)
    np.testing.assert_allclose(likelihood.call(y, OUTPUTS), per_example, rtol=1e-5)
    weights = np.arange(5.0)
    weighted = (weights * per_example).mean()
    np.testing.assert_allclose(likelihood(y, OUTPUTS, weights), weighted, rtol=1e-5)


@pytest.mark.parametrize("likelihood", [likelihoods.Normal(1), likelihoods.Bernoulli()])
def test_a_vector_of_targets_is_not_broadcast(likelihood):
    outputs, y = OUTPUTS[:, 0, :1], LABELS[:, 0] % 2
    traced = tf.function(lambda y, outputs: likelihood(y, outputs)).get_concrete_function(
        tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 1])
    )
    assert likelihood(y, outputs) == likelihood(y[:, None], outputs) == likelihood(y, outputs[:, 0])
    np.testing.assert_allclose(traced(tf.constant(y), outputs), likelihood(y, outputs), rtol=1e-6)


@pytest.mark.parametrize(
    ("likelihood", "y", "outputs", "message"),
    [
        (likelihoods.Normal(1), np.zeros(2), np.zeros((2, 2)), r"y.shape=\(2,\)"),
        (likelihoods.Normal(1), np.zeros((2, 1)), np.zeros((2, 3)), r"shape \(2, 3\)"),
        (likelihoods.Normal(1), [np.nan], [[0.0]], "finite. Received: nan"),
        (likelihoods.Normal(), [0.0], [[0.0]], "LearnedScale"),
        (likelihoods.Categorical(), [3], [[0.0, 0, 0]], r"\[0, 3\).*Received: 3"),
        (likelihoods.Categorical(), [-1], [[0.0, 0, 0]], "Received: -1"),
        (likelihoods.Categorical(), [0.5], [[0.0, 0, 0]], "Received: 0.5"),
        (likelihoods.Categorical(), [[0.5, 0.5]], [[0.0, 0]], "one-hot"),
        (likelihoods.Categorical(), [0], [[0.0]], "Bernoulli"),
        (likelihoods.Bernoulli(), [-1], [[0.0]], "0 or 1. Received: -1"),
        (likelihoods.Categorical(from_logits=False), [0], [[0.9, 0.9]], "sum to 1"),
        (likelihoods.Poisson(), [1.5], [[0.0]], "counts.*Received: 1.5"),
        (likelihoods.Bernoulli(from_logits=False), [1], [[2.0]], "must be probabilities"),
    ],
)
def test_bad_input(likelihood, y, outputs, message):
    with pytest.raises(ValueError, match=message):
        likelihood(y, outputs)


def test_a_bad_label_raises_in_a_graph_and_is_nan_under_xla():
    arguments = tf.constant([0, 7]), tf.zeros((2, 3))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"range \[0, 3\).*7"):
        tf.function(likelihoods.Categorical())(*arguments)
    assert np.isnan(tf.function(likelihoods.Categorical(), jit_compile=True)(*arguments))


@pytest.mark.parametrize(
    "ending",
    [
        lambda: [keras.layers.Dense(3, "softmax")],
        lambda: [
            keras.layers.RepeatVector(1),
            keras.layers.TimeDistributed(keras.layers.Dense(3, "softmax")),
        ],
        lambda: [keras.layers.Dense(3), keras.layers.Softmax(), keras.layers.Reshape((3,))],
        lambda: [keras.layers.Dense(3, "sigmoid", dtype="mixed_bfloat16")],
    ],
)
def test_probabilities_are_not_taken_for_logits(ending):
    model = keras.Sequential([keras.Input((4,)), *ending()])
    model.compile("sgd", likelihoods.Categorical())
    with pytest.raises(ValueError, match="takes logits"):
        model.fit(*problems.classification(), verbose=0)


def test_padded_steps_count_for_nothing():
    model = keras.Sequential([keras.layers.Embedding(5, 3, mask_zero=True), keras.layers.Dense(2)])
    likelihood = likelihoods.Categorical()
    model.compile("sgd", likelihood, metrics=likelihood.metrics())
    padded = model.evaluate(np.array([[1, 2, 0]]), np.array([[0, 1, -1]]), verbose=0)
    np.testing.assert_allclose(
        padded, model.evaluate(np.array([[1, 2]]), np.eye(2)[:1, ::-1], verbose=0)
    )


def test_metrics_read_the_means_and_not_the_scales():
    outputs, y = OUTPUTS[:, 0, :2], REAL[:, 0, 0]
    rmse, mae = (metric(y, outputs) for metric in likelihoods.Normal().metrics())
    np.testing.assert_allclose(rmse, np.sqrt(np.mean((y - outputs[:, 0]) ** 2)), rtol=1e-6)
    np.testing.assert_allclose(mae, np.mean(np.abs(y - outputs[:, 0])), rtol=1e-6)
    [accuracy] = likelihoods.Bernoulli().metrics()
    assert accuracy([1, 1, 0, 0], [[0.2], [0.4], [-1.0], [3.0]]) == 0.75


def test_a_subclass_that_hides_an_argument_is_not_saved_without_it():
    class Hidden(likelihoods.Likelihood):
        def __init__(self, df=3.0):
            super().__init__()

    with pytest.raises(NotImplementedError, match=r"\['df'\]"):
        Hidden(5.0).get_config()


def test_the_outputs_may_be_a_variable_of_tensorflows():
    loss = likelihoods.Normal(1.0)([[1.0]], tf.Variable([[0.0]]))
    assert float(loss) == pytest.approx(-stats.norm.logpdf(1))
