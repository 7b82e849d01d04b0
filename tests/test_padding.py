"""Steps that a model masks as padding are not scored, whatever layers follow the mask."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import tfp_bdl as bdl
from tests import posteriors
from tests.backends import only_tensorflow, tf
from tfp_bdl._model import training_pass

pytestmark = pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")

LIKELIHOOD = bdl.likelihoods.Categorical()
X, Y = np.random.default_rng(0).integers(1, 3, (2, 8, 3))
PADDED = [np.pad(each, [(0, 0), (0, 2)]) for each in (X, Y)]


def tagger(body, length=None, **options):
    tokens = keras.Input((length,), dtype="int32")
    steps = body(layers.Embedding(3, 4, mask_zero=True, **options)(tokens))
    model = keras.Model(tokens, layers.Dense(3, dtype="float32")(steps))
    model.compile("sgd", LIKELIHOOD, metrics=LIKELIHOOD.metrics())
    return model


def lstm(steps, **options):
    return layers.LSTM(4, return_sequences=True, **options)(steps)


def point(model, likelihood=LIKELIHOOD):
    return bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihood)


def exact_nll(model):
    """Of the real steps of the padded batch."""
    logits = np.asarray(model(PADDED[0]))[:, :3]
    return float(LIKELIHOOD(Y, logits))


BODIES = {
    "LSTM": lstm,
    "stacked": lambda x: layers.GRU(4, return_sequences=True, return_state=True)(lstm(x))[0],
    "both ways": lambda x: layers.Bidirectional(layers.GRU(2, return_sequences=True))(x),
    "each step": lambda x: layers.TimeDistributed(layers.Dense(4))(x),
    "convolution": lambda x: layers.LayerNormalization()(layers.Conv1D(4, 2, padding="causal")(x)),
    "residual": lambda x: x + layers.MultiHeadAttention(1, 2)(x, x),
}


@pytest.mark.parametrize("body", BODIES)
def test_the_loss_and_the_scores_leave_the_padding_out(body):
    model = tagger(BODIES[body])
    posterior, expected = point(model), exact_nll(model)
    np.testing.assert_allclose(posterior.predict_draws(PADDED[0])[0], model(PADDED[0]), atol=1e-6)
    scores = posterior.evaluate(*PADDED)
    assert scores["nll"] == pytest.approx(expected, rel=1e-5)
    assert model.test_on_batch(*PADDED) == pytest.approx([expected, scores["accuracy"]], rel=1e-5)


def test_a_training_step_is_as_without_the_padding():
    def trained(x, y):
        keras.utils.set_random_seed(0)
        (model := tagger(lstm)).train_on_batch(x, y)
        return model.get_weights()

    for padded, plain in zip(trained(*PADDED), trained(X, Y), strict=True):
        np.testing.assert_allclose(padded, plain, atol=1e-6)


@only_tensorflow
def test_a_compiled_step_runs_the_recurrent_layer_once():
    model = tagger(lstm)
    step = tf.function(model.test_step).get_concrete_function(tuple(map(tf.constant, PADDED)))
    loops = [each for each in step.graph.get_operations() if each.type.endswith("While")]
    needed = {step.structured_outputs["loss"].op}
    for operation in reversed(step.graph.get_operations()):
        if operation in needed or operation._is_stateful:
            needed |= {operation, *(each.op for each in operation.inputs)}
    assert len(needed.intersection(loops)) == 1


class Rescaled(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.scale = inner, layers.Rescaling(2.0)

    def call(self, x):
        return self.scale(self.inner(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Rescaled(tagger(lstm)),
        lambda: tagger(lambda x: lstm(x, dtype="mixed_bfloat16"), dtype="mixed_bfloat16"),
        lambda: bdl.to_mean_field(tagger(lstm), num_data=8, layers="all"),
    ],
    ids=["nested", "mixed precision", "mean field"],
)
def test_the_pass_of_sample_carries_the_mask(make):
    (model := make())(x := ops.convert_to_tensor(PADDED[0]))
    values = [keras.ops.convert_to_tensor(each.numpy()) for each in model.variables]
    outputs = training_pass(model, values, x)[0]
    expected = LIKELIHOOD(Y, np.asarray(outputs)[:, :3])
    assert float(LIKELIHOOD(PADDED[1], outputs)) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(("chosen", "curvature"), [("last", "full"), ("all", "kronecker")])
def test_laplace_and_its_export_are_as_without_the_padding(chosen, curvature):
    model = tagger(lambda x: layers.Dense(2)(layers.SimpleRNN(2, return_sequences=True)(x)))
    chosen = model.layers[-2:] if chosen == "all" else chosen
    options = {"layers": chosen, "curvature": curvature, "prior": bdl.priors.Normal(), "seed": 0}
    padded, plain = (bdl.laplace(model, *each, num_draws=3, **options) for each in (PADDED, (X, Y)))
    assert padded.settings["log_evidence"] == pytest.approx(plain.settings["log_evidence"], 2e-2)
    served = {name: np.asarray(v)[:, :3] for name, v in padded.as_model()(PADDED[0]).items()}
    posteriors.assert_agree(served, posteriors.summaries(padded.predict(X)))


class Reversing(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.last = layers.Embedding(3, 4, mask_zero=True), layers.Dense(3)

    def call(self, x):
        return self.last(ops.flip(self.embedding(x), 1))


@pytest.mark.parametrize(
    ("make", "place"),
    [
        (lambda: tagger(lambda x: layers.Lambda(ops.flip, name="mine")(lstm(x)), 5), "'mine'"),
        (Reversing, "an operation after the layer 'embedding"),
    ],
)
def test_a_lost_mask_is_refused_unless_each_step_has_a_weight(make, place):
    (model := make())(PADDED[0])
    model.compile("sgd", LIKELIHOOD, metrics=LIKELIHOOD.metrics())
    posterior, weights = point(model), (PADDED[0] > 0).astype("float32")
    prediction = posterior.predict(PADDED[0])
    for score in (
        lambda: model.test_on_batch(*PADDED),
        lambda: posterior.evaluate(*PADDED),
        lambda: posterior.evaluate(*PADDED, sample_weight=np.ones(8)),
        lambda: prediction.log_prob(PADDED[1]),
        lambda: bdl.laplace(model, *PADDED),
        lambda: bdl.conformalize(posterior, *PADDED),
    ):
        with pytest.raises(ValueError, match=f"mask is lost in {place}"):
            score()
    expected = pytest.approx(exact_nll(model), rel=1e-5)
    assert posterior.evaluate(*PADDED, sample_weight=weights)["nll"] == expected
    assert model.test_on_batch(*PADDED, sample_weight=weights)[0] == expected


def test_a_mask_that_is_lost_with_the_last_axis_is_refused():
    ending = [layers.Embedding(3, 1, mask_zero=True), layers.Flatten(name="flat")]
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *ending])
    with pytest.raises(ValueError, match="lost in 'flat'"):
        point(model, bdl.likelihoods.Normal(1.0)).evaluate(*PADDED)


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_an_input_that_keras_casts_does_not_take_the_mask_of_another(dtype):
    tokens, extra = keras.Input((5,), dtype="int32"), keras.Input((5, 4))
    embedded = layers.Embedding(3, 4, mask_zero=True)(tokens)
    heads = [layers.Dense(3)(lstm(embedded)), layers.Dense(3, dtype=dtype)(extra)]
    posterior = point(keras.Model([tokens, extra], heads), [None, LIKELIHOOD])
    x = PADDED[0], np.ones((8, 5, 4))
    expected = float(LIKELIHOOD(PADDED[1], posterior.predict_draws(x)[1][0]))
    assert posterior.evaluate(x, [PADDED[1]] * 2)["nll"] == pytest.approx(expected, rel=1e-4)


def decoder(encoded):
    """It has as many steps as the input, and attends to the input's."""
    queries = lstm(layers.RepeatVector(5)(layers.GlobalAveragePooling1D()(encoded)))
    return layers.Attention()([queries, lstm(encoded)])


@pytest.mark.parametrize(
    "body",
    [decoder, lambda x: layers.Reshape((5, 2))(layers.Dense(10)(layers.Flatten()(x)))],
    ids=["decoder", "flattened"],
)
def test_outputs_with_steps_of_their_own_are_scored_whole(body):
    model = tagger(body, 5)
    expected = pytest.approx(float(LIKELIHOOD(PADDED[1], np.asarray(model(PADDED[0])))), rel=1e-5)
    assert point(model).evaluate(*PADDED)["nll"] == expected
    assert model.test_on_batch(*PADDED)[0] == expected
