"""Laplace's approximation against Gaussians that are worked out in full."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers
from scipy import linalg, special, stats

import tfp_bdl as bdl
from tests import backends, posteriors
from tests.backends import ON_JAX, tf, tfd
from tfp_bdl import likelihoods
from tfp_bdl._inference import laplace_sweeps
from tfp_bdl.priors import Normal

rng = np.random.default_rng(0)
X = rng.normal(1, 1, size=(30, 3)).astype("float32")
IMAGES = rng.normal(size=(30, 5, 5, 1)).astype("float32")
TOKENS = rng.integers(1, 5, size=(30, 3)).astype("int32") * (
    np.arange(3) < rng.integers(1, 4, (30, 1))
)
REAL, LABELS = rng.normal(X[:, :2], 0.5), rng.integers(3, size=30)
PRIOR = Normal(0.7)


def flat(values):
    return np.concatenate([np.ravel(each) for each in values]).astype(np.float64)


def covariance_of(posterior):
    """Exactly, from what a draw makes of each unit vector in place of its noise."""

    class Unit:
        def __init__(self, index):
            self.index = index

        def standard_normal(self, shape):
            return np.eye(np.prod(shape))[self.index].reshape(shape)

    spreads = sorted(posterior._draws[0].values.spreads, key=lambda each: each.positions[0])
    roots = [np.stack([s.draw(Unit(i)) for i in range(s.deviations.size)], 1) for s in spreads]
    return linalg.block_diag(*(root @ root.T for root in roots))


def jacobian(model, x, variables):
    """`[examples, outputs, weights]`."""
    if ON_JAX:

        def outputs_at(values):
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return model(x).reshape(len(x), -1)

        parts = backends.jax.jit(backends.jax.jacrev(outputs_at))([v.value for v in variables])
        return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], -1)

    @tf.function(autograph=False)
    def gradient(x, direction):
        with tf.GradientTape() as tape:
            outputs = tf.reshape(model(x), [-1])
        parts = tape.gradient(outputs, [v.value for v in variables], direction)
        return tf.concat([tf.cast(tf.reshape(part, [-1]), "float64") for part in parts], 0)

    outputs, x = np.asarray(model(x)), tf.constant(x)
    rows = [gradient(x, direction) for direction in np.eye(outputs.size, dtype=outputs.dtype)]
    return np.reshape(rows, (len(outputs), outputs[0].size, -1))


def softmax_curvature(model, x, j, classes=3, mask=1):
    """The sum over each place's label, from the Jacobian `j`."""
    j = (j.reshape(len(x), -1, classes, j.shape[-1]) * mask).reshape(-1, classes, j.shape[-1])
    p = special.softmax(np.reshape(model(x), (-1, classes)), -1)
    hessians = p[:, :, None] * np.eye(classes) - p[:, :, None] * p[:, None]
    return np.einsum("nci,ncd,ndj->ij", j, hessians, j, optimize=True)


@pytest.fixture
def in_float64():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")


def linear_gaussian(noise=0.5, scale=0.7, loc=0.0):
    """A model at its last layer's posterior mean; that layer's design; the exact covariance."""
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), layers.Dense(2)])
    design = np.c_[model.layers[0](X), np.ones(len(X))].astype(np.float64)
    covariance = np.linalg.inv(design.T @ design / noise**2 + np.eye(5) / scale**2)
    mean = covariance @ (design.T @ REAL / noise**2 + loc / scale**2)
    model.layers[1].set_weights([mean[:4], mean[4]])
    return model, design, covariance


def exact_evidence(design, noise, scale, loc=0.0):
    spread = scale**2 * design @ design.T + noise**2 * np.eye(len(design))
    return stats.multivariate_normal(design.sum(1) * loc, spread).logpdf(REAL.T).sum()


@pytest.mark.parametrize("curvature", ["full", "kronecker"])
def test_a_linear_gaussian_last_layer_has_the_closed_form(curvature):
    model, design, covariance = linear_gaussian(loc=0.3)
    options = {"prior": Normal(0.7, loc=0.3), "likelihood": likelihoods.Normal(0.5), "seed": 0}
    posterior = bdl.laplace(
        model, X, REAL, curvature=curvature, num_draws=4000, batch_size=7, **options
    )
    np.testing.assert_allclose(covariance_of(posterior), np.kron(covariance, np.eye(2)), atol=1e-6)
    assert posterior.settings["log_evidence"] == pytest.approx(
        exact_evidence(design, 0.5, 0.7, 0.3)
    )
    prediction, variance = posterior.predict(X), np.sum(design @ covariance * design, 1)[:, None]
    np.testing.assert_allclose(prediction.epistemic() / variance, 1, atol=0.08)
    np.testing.assert_allclose((prediction.mean() - model(X)) / variance**0.5, 0, atol=0.06)


def convolutional():
    body = [layers.Conv2D(2, 2, activation="tanh"), layers.MaxPooling2D(3, 2, "same")]
    return keras.Sequential(
        [keras.Input((5, 5, 1)), *body, layers.Flatten(), layers.Dense(3)]
    ), IMAGES


def shared_and_normalised():
    inputs, twice = keras.Input((3,)), layers.Dense(3, "gelu")
    return keras.Model(inputs, twice(layers.LayerNormalization()(twice(inputs)))), X


def padded_sequences():
    body = [layers.Embedding(5, 2, mask_zero=True), layers.Dense(2, "swish"), layers.Dense(3)]
    return keras.Sequential([keras.Input((3,), dtype="int32"), *body]), TOKENS


def recurrent():
    body = [layers.Reshape((3, 1)), layers.Dense(2), layers.SimpleRNN(2), layers.Dense(3)]
    return keras.Sequential([keras.Input((3,)), *body]), X


def folded_steps():
    inputs = keras.Input((3,))
    hidden = layers.Dense(2, "tanh")(keras.ops.reshape(inputs, (-1, 1)))
    return keras.Model(inputs, layers.Dense(3)(keras.ops.reshape(hidden, (-1, 6)))), X


def attention_with_lora():
    inputs, attention = keras.Input((3,)), layers.MultiHeadAttention(1, 2)
    steps = layers.Dense(2, trainable=False)(layers.Reshape((3, 1))(inputs))
    model = keras.Model(inputs, layers.Dense(3)(layers.Flatten()(attention(steps, steps))))
    attention.query_dense.enable_lora(1)
    attention.query_dense.lora_kernel_b.assign(np.ones((1, 2)))
    return model, X


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize(
    "network",
    [
        convolutional,
        shared_and_normalised,
        padded_sequences,
        recurrent,
        folded_steps,
        attention_with_lora,
    ],
)
def test_a_network_has_the_gaussian_of_its_explicit_jacobian(network):
    model, x = network()
    y, mask = (x % 3, (x > 0)[..., None, None]) if x is TOKENS else (LABELS, 1)
    variables = model.trainable_weights
    j = jacobian(model, x, variables)
    curvature = softmax_curvature(model, x, j, mask=mask)
    options = {
        "prior": PRIOR,
        "likelihood": likelihoods.Categorical(),
        "num_draws": 2,
        "layers": "all",
    }
    posterior = bdl.laplace(model, x, y, batch_size=16, **options)
    precision = curvature + np.eye(len(curvature)) / 0.7**2
    np.testing.assert_allclose(covariance_of(posterior), np.linalg.inv(precision), atol=1e-6)
    diagonal = bdl.laplace(model, x, y, curvature="diagonal", **options)
    found, expected = np.diag(covariance_of(diagonal)), 1 / np.diag(precision)
    np.testing.assert_allclose(np.sort(found), np.sort(expected), rtol=1e-5)
    weights = dict(zip(map(id, model.weights), posterior.get_weights(1), strict=True))
    change = j @ flat(weights[id(v)] - v.numpy() for v in variables)
    moved = posterior.predict_draws(x)[1] - np.asarray(model(x))
    np.testing.assert_allclose(moved.reshape(change.shape), change, atol=1e-5 if ON_JAX else 1e-6)


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize("curvature", ["full", "diagonal"])
def test_a_last_softmax_over_padded_steps_is_read_through_its_logits(curvature):
    model, x = padded_sequences()
    j = jacobian(model, x, model.layers[-1].weights)
    expected = softmax_curvature(model, x, j, mask=(x > 0)[..., None, None])
    expected = np.diag(np.diag(expected)) if curvature == "diagonal" else expected
    model.layers[-1].activation = keras.activations.softmax
    model.compile("sgd", "sparse_categorical_crossentropy")
    given = bdl.likelihoods.Categorical() if curvature == "full" else None
    posterior = bdl.laplace(model, x, x % 3, prior=PRIOR, curvature=curvature, likelihood=given)
    assert not posterior.likelihood.from_logits
    precision = np.linalg.inv(covariance_of(posterior))
    np.testing.assert_allclose(precision, expected + np.eye(9) / 0.7**2, atol=1e-6)


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize("case", ["one example", "linear", "pixels", "padded"])
def test_kronecker_is_each_layers_full_block_where_theory_says_so(case):
    """Where the outputs' curvature is the same at every place, and no two places interact."""
    x, likelihood, body = {
        "one example": (X[:1], likelihoods.Bernoulli(), [layers.Dense(2, "tanh"), layers.Dense(2)]),
        "linear": (X, likelihoods.Normal(0.5), [layers.Dense(2), layers.Dense(2)]),
        "pixels": (
            IMAGES,
            likelihoods.Normal(0.5),
            [layers.Conv2D(2, 2, 2, "same"), layers.Dense(2)],
        ),
        "padded": (
            TOKENS,
            likelihoods.Normal(0.5),
            [layers.Embedding(5, 2, mask_zero=True), layers.Dense(2), layers.Dense(2)],
        ),
    }[case]
    model = keras.Sequential([keras.Input(x.shape[1:]), *body])
    y, options = np.ones(model(x).shape), {"prior": PRIOR, "likelihood": likelihood}
    both = bdl.laplace(model, x, y, layers=body[-2:], curvature="kronecker", **options)
    alone = [
        bdl.laplace(model, x, y, layers=[one], curvature="full", **options) for one in body[-2:]
    ]
    expected = linalg.block_diag(*map(covariance_of, alone))
    np.testing.assert_allclose(covariance_of(both), expected, atol=1e-5 if ON_JAX else 1e-9)
    last = bdl.laplace(model, x, y, curvature="kronecker", **options)
    np.testing.assert_allclose(
        covariance_of(last), covariance_of(alone[1]), atol=1e-5 if ON_JAX else 1e-9
    )


class OwnPoisson(likelihoods.Likelihood):
    def distribution(self, outputs):
        return tfd.Poisson(log_rate=outputs)


BY_SAMPLING = [
    OwnPoisson(),
    likelihoods.ZeroInflated(likelihoods.Poisson()),
    likelihoods.MultivariateNormal([[1.0, 0.6], [0.6, 2.0]]),
]


@pytest.mark.parametrize(
    "likelihood",
    [
        *(likelihoods.Normal(), likelihoods.Laplace(), likelihoods.StudentT(df=3)),
        *(likelihoods.Poisson(), likelihoods.Bernoulli()),
        likelihoods.Tempered(likelihoods.Categorical(), 2.0),
        *BY_SAMPLING,
    ],
    ids=repr,
)
def test_each_likelihoods_curvature_is_the_variance_of_its_score(likelihood):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(2, use_bias=False)])
    if isinstance(likelihood, OwnPoisson):
        backends.require_tensorflow()
    outputs = np.tile(model(np.ones((1, 1))), [100_000, 1])
    y = bdl.Prediction([outputs], likelihood).sample(1, seed=1)[0]
    expected = 400 * np.cov(backends.gradient(lambda o: likelihood.log_prob(y, o), outputs).T)
    posterior = bdl.laplace(
        model, np.ones((400, 1)), y[:400], likelihood=likelihood, prior=Normal(1), seed=0
    )
    found = np.linalg.inv(covariance_of(posterior)) - np.eye(2)
    np.testing.assert_allclose(found, expected, rtol=0.05, atol=0.02 * expected.max())
    assert posterior.settings["exact_curvature"] is not (likelihood in BY_SAMPLING)


def test_random_probes_estimate_the_curvature_of_many_outputs(monkeypatch):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, "tanh"), layers.Dense(3)])
    options = {"layers": "all", "prior": PRIOR, "likelihood": likelihoods.Categorical(), "seed": 0}
    exact = np.linalg.inv(covariance_of(bdl.laplace(model, X, LABELS, **options)))
    monkeypatch.setattr(laplace_sweeps, "MOST_EXACT", 2)
    posterior = bdl.laplace(model, X, LABELS, **options)
    error = np.linalg.norm(np.linalg.inv(covariance_of(posterior)) - exact) / np.linalg.norm(exact)
    assert 0 < error < (0.08 if ON_JAX else 0.05) and not posterior.settings["exact_curvature"]


def test_a_thousand_classes_and_what_would_not_fit():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(300), layers.Dense(1000, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    posterior = bdl.laplace(model, X, LABELS, prior=PRIOR, num_draws=3)
    assert (posterior.settings["curvature"], posterior.settings["exact_curvature"]) == (
        "kronecker",
        True,
    )
    np.testing.assert_allclose(posterior.predict(X).mean().sum(1), 1)
    with pytest.raises(MemoryError, match=r'needs 3,624.1 GB.*"kronecker" or "diagonal"'):
        bdl.laplace(model, X, LABELS, curvature="full")


def test_each_head_has_its_last_layer_and_a_learned_scale_stays():
    inputs = keras.Input((3,))
    hidden = layers.Dense(4, "tanh")(inputs)
    price = bdl.layers.LearnedScale(0.5, name="price")(layers.Dense(2, name="mean")(hidden))
    model = keras.Model(inputs, [price, layers.Dense(3, name="kind")(hidden)])
    model.trainable = False
    heads = [likelihoods.Normal(), likelihoods.Categorical()]
    posterior = bdl.laplace(model, X, (REAL, LABELS), likelihood=heads, prior=PRIOR)
    assert posterior.settings["weights"] == ["mean/kernel", "mean/bias", "kind/kernel", "kind/bias"]
    design = np.c_[model.layers[1](X), np.ones(len(X))]
    expected = np.kron(np.linalg.inv(design.T @ design / 0.25 + np.eye(5) / 0.49), np.eye(2))
    np.testing.assert_allclose(covariance_of(posterior)[:10, :10], expected, atol=1e-5)


def test_a_tied_kernel_counts_every_use():
    class Tied(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = layers.Dense(3, use_bias=False)

        def call(self, x):
            return self.inner(x) + keras.ops.matmul(x, self.inner.kernel)

    (model := Tied())(X)
    options = {"prior": PRIOR, "likelihood": likelihoods.Normal(1.0), "curvature": "diagonal"}
    found = 1 / np.diag(covariance_of(bdl.laplace(model, X, X, **options)))
    np.testing.assert_allclose(found, np.repeat(4 * np.sum(X**2, 0), 3) + 1 / 0.49, rtol=1e-5)


def test_a_linearised_posterior_is_stored_pickled_and_merged_as_it_is(tmp_path):
    posterior, x = posteriors.laplace_of_all()
    expected = posterior.predict_draws(x)
    posterior.save(tmp_path / "store")
    last = posteriors.laplace_of_last()[0]
    copies = bdl.Posterior.load(tmp_path / "store"), pickle.loads(pickle.dumps(posterior))
    found = last.merge(*copies).predict_draws(x)[len(last) :]
    np.testing.assert_allclose(found, np.concatenate([expected] * 2), atol=1e-6)
    assert expected.min() >= 0 and np.allclose(expected.sum(-1), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": None}, "`likelihood` must be given"),
        ({"y": None}, "`y` must be given"),
        ({"y": LABELS + 1}, r"range \[0, 3\)"),
        ({"likelihood": likelihoods.Categorical(from_logits=False)}, "probabilities"),
        ({"layers": ["missing"]}, "`layers` must be"),
        ({"prior": bdl.priors.Laplace()}, "`priors.Normal` for every"),
        ({"curvature": "kron"}, "`curvature` must be one of"),
    ],
)
def test_bad_arguments(options, message):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3)])
    with pytest.raises(ValueError, match=message):
        bdl.laplace(model, X, **{"y": LABELS, "likelihood": likelihoods.Categorical(), **options})


def test_every_branch_into_a_head_has_its_last_layer():
    inputs = keras.Input((3,))
    hidden = layers.Dense(4, "tanh")(inputs)
    ends = [layers.Dense(2, name=name, use_bias=False)(hidden) for name in ("mean", "scale")]
    model = keras.Model(inputs, layers.Concatenate()(ends))
    posterior = bdl.laplace(model, X, REAL, likelihood=likelihoods.Normal())
    assert posterior.settings["weights"] == ["mean/kernel", "scale/kernel"]


@pytest.mark.parametrize("activation", ["softmax", "exponential"])
def test_a_last_activation_of_each_step_keeps_its_range(activation):
    last = layers.TimeDistributed(layers.Dense(2, activation))
    model, x = keras.Sequential([keras.Input((3, 1)), layers.Dense(2), last]), X[..., np.newaxis]
    likelihood, y = likelihoods.Categorical(from_logits=False), X > 1
    if activation == "exponential":
        likelihood, y = likelihoods.Normal(10.0), model(x)
    posterior = bdl.laplace(model, x, y, layers="all", prior=Normal(3), likelihood=likelihood)
    outputs = posterior.predict_draws(x)
    assert outputs.min() >= 0 and outputs.std(axis=0).max() > 0.01


@pytest.mark.parametrize("case", ["words", "groups"])
def test_operations_that_cannot_be_vectorised(case):
    if case == "words":
        x, first = np.array([["a b"], ["b"], ["a b a"]], object), keras.Input((1,), dtype="string")
        body = [layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=3)]
        body += [layers.Embedding(4, 2)]
    else:
        x, first = IMAGES[:3].repeat(2, -1), keras.Input((5, 5, 2))
        body = [layers.Conv2D(2, 4, groups=2)]
    model = keras.Sequential([first, *body, layers.Flatten(), layers.Dense(3)])
    options = {"layers": "all", "prior": PRIOR, "likelihood": likelihoods.Categorical()}
    found = np.linalg.inv(covariance_of(bdl.laplace(model, x, LABELS[:3], **options)))
    x = tf.constant(x)
    expected = softmax_curvature(model, x, jacobian(model, x, model.trainable_weights))
    np.testing.assert_allclose(found, expected + np.eye(len(found)) / 0.49, atol=1e-4)
