"""Models as people build them, from `fit` to a stored posterior."""

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import posteriors, problems
from tfp_bdl import likelihoods, metrics

X, Y = problems.classification(40)
TOKENS = np.random.default_rng(0).integers(1, 9, size=(40, 5))


def drawn(model, x, loss):
    """Draws about the model's weights, with the likelihood of its compiled loss."""
    model(x)
    model.compile(loss=loss)
    return posteriors.perturbed(model, None, draws=2)


def keras_loss(model, posterior, x, y):
    """The compiled loss at the last draw."""
    model.set_weights(posterior.get_weights(-1))
    y = keras.tree.map_structure(keras.ops.convert_to_tensor, y)
    return float(model.compute_loss(x, y, model(x)))


class Subclassed(keras.Model):
    traces = 0

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5)]
        self.head = layers.Dense(3)

    def call(self, x, training=False):
        Subclassed.traces += 1  # A posterior calls a copy.
        for layer in self.stack:
            x = layer(x, training=training)
        return self.head(x)


def nested_shared_and_frozen():
    shared = layers.Dense(4, "tanh")
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4, trainable=False)])
    inputs = {"a": keras.Input((4,), name="a"), "b": keras.Input((4,), name="b")}
    hidden = layers.BatchNormalization()(inner(shared(inputs["a"])) + shared(inputs["b"]))
    return keras.Model(inputs, layers.Dense(3)(hidden))


def recurrent_with_attention():
    tokens, extra = keras.Input((5,), dtype="int32"), keras.Input((4,))
    embedded = layers.Embedding(9, 4)(tokens)
    hidden = layers.LSTM(4)(layers.MultiHeadAttention(1, 4)(embedded, embedded))
    return keras.Model([tokens, extra], layers.Dense(3)(hidden + extra))


def normalized():
    normalization = layers.Normalization()
    normalization.adapt(5 * X + 3)
    return keras.Sequential([keras.Input((4,)), normalization, layers.Dense(3)])


def per_pixel():
    return keras.Sequential([keras.Input((2, 2, 1)), layers.Conv2D(3, 1)])


@pytest.mark.parametrize(
    ("build", "x", "y"),
    [
        (Subclassed, X, Y),
        (normalized, X, Y),
        (nested_shared_and_frozen, {"a": X, "b": -X}, Y),
        (recurrent_with_attention, (TOKENS, X), Y),
        (per_pixel, X.reshape(40, 2, 2, 1), TOKENS[:, :4].reshape(40, 2, 2) % 3),
    ],
)
def test_a_stored_sample_predicts_as_the_model_did_then(build, x, y, tmp_path):
    model, then = build(), []
    model.compile(bdl.optimizers.SGLD(0.05, num_data=40), likelihoods.Categorical())
    collector = bdl.callbacks.SampleCollector(directory=tmp_path)

    def record(*_):
        """A draw has BatchNorm statistics of its own, which tests/callbacks checks."""
        own, drawn = model.get_weights(), collector.posterior.get_weights(-1)
        triples = zip(model.weights, own, drawn, strict=True)
        model.set_weights([new if "moving" in v.name else old for v, old, new in triples])
        then.append(model.predict_on_batch(x))
        model.set_weights(own)

    recorder = keras.callbacks.LambdaCallback(on_epoch_end=record)
    problems.fit(model, bdl.batches(x, y, batch_size=20), epochs=3, callbacks=[collector, recorder])
    before = [variable.numpy() for variable in model.variables]

    loaded = bdl.Posterior.load(tmp_path, custom_objects={"Subclassed": Subclassed})
    for posterior in (collector.posterior, loaded):
        np.testing.assert_allclose(posterior.predict_draws(x, batch_size=7), then, atol=1e-5)
    assert loaded.evaluate(x, y)["nll"] == pytest.approx(metrics.nll(loaded.predict(x), y))
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)


def test_the_model_is_traced_once_for_all_draws_and_batch_sizes():
    model = Subclassed()
    posterior = drawn(model, X, likelihoods.Categorical())
    Subclassed.traces = 0
    posterior.predict(X, batch_size=7)
    posterior.evaluate(X[:3], Y[:3])
    assert Subclassed.traces == 1


@pytest.mark.parametrize(
    ("loss", "outputs", "activation", "y"),
    [
        ("sparse_categorical_crossentropy", 3, "softmax", Y),
        (keras.losses.CategoricalCrossentropy(from_logits=True), 3, None, np.eye(3)[Y]),
        (keras.losses.binary_crossentropy, 1, "sigmoid", Y > 0),
        (likelihoods.Bernoulli(), 4, None, X > 0),
        (likelihoods.Normal(), 2, None, X[:, 0]),
        (likelihoods.Poisson(), 1, None, Y),
    ],
)
def test_one_draws_nll_is_the_compiled_loss(loss, outputs, activation, y):
    model = problems.dense(outputs, activation)
    posterior = drawn(model, X, loss)
    assert posterior[-1].evaluate(X, y)["nll"] == pytest.approx(
        keras_loss(model, posterior, X, y), rel=1e-5
    )


def test_a_softmax_model_is_refused_by_a_likelihood_of_logits():
    model = problems.dense(3, "softmax")
    posterior = drawn(model, X, "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="takes logits"):
        posterior.with_likelihood(likelihoods.Categorical()).predict(X)


def test_a_softmax_that_only_its_values_give_away_is_refused_too():
    model = keras.Sequential([layers.Dense(3, "softmax"), layers.Rescaling(1.0)])
    posterior = drawn(model, X, likelihoods.Categorical())
    with pytest.raises(ValueError, match="takes logits"):
        posterior.evaluate(X, Y)


def test_models_with_their_heads_in_another_order_are_not_merged():
    members = []
    for names in ("ab", "ba"):
        inputs = keras.Input((4,))
        model = keras.Model(inputs, [layers.Dense(1, name=name)(inputs) for name in names])
        loss = [likelihoods.Normal(1.0)] * 2
        members.append(drawn(model, X, loss))
    with pytest.raises(ValueError, match="in one order"):
        bdl.Posterior.merge(members)


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_heads(as_dict, tmp_path):
    inputs = keras.Input((4,))
    size, kind = layers.Dense(1, name="size")(inputs), layers.Dense(3, name="kind")(inputs)
    model = keras.Model(inputs, {"size": size, "kind": kind} if as_dict else [size, kind])
    loss = {"size": likelihoods.Normal(1.0), "kind": likelihoods.Categorical()}
    y = {"size": X[:, 0], "kind": Y} if as_dict else (X[:, 0], Y)
    drawn(model, X, loss).save(tmp_path)
    posterior = bdl.Posterior.load(tmp_path)

    predictions, scores = posterior.predict(X), posterior.evaluate(X, y)
    sizes, kinds = (predictions["size"], predictions["kind"]) if as_dict else predictions
    assert scores["size_rmse"] == pytest.approx(metrics.rmse(sizes, X[:, 0]))
    assert scores["size_coverage_90"] == metrics.interval_coverage(sizes, X[:, 0])
    assert scores["kind_accuracy"] == metrics.accuracy(kinds, Y)
    joint = keras_loss(model, posterior, X, y)
    assert posterior[-1].evaluate(X, y)["nll"] == pytest.approx(joint, rel=1e-5)


def test_padding_and_batches_of_varying_length_score_alike():
    model = keras.Sequential([layers.Embedding(9, 4, mask_zero=True), layers.Dense(3)])
    tokens, labels = TOKENS.copy(), TOKENS % 3
    tokens[:20, 3:] = 0
    posterior = drawn(model, tokens, likelihoods.Categorical())
    trimmed = iter([(tokens[:20, :3], labels[:20, :3]), (tokens[20:], labels[20:])])
    scores = posterior.evaluate(tokens, labels)
    assert scores == pytest.approx(posterior.evaluate(trimmed))
    assert metrics.accuracy(posterior.predict(tokens), labels) == scores["accuracy"]
