"""A small posterior of every source of draws, with inputs that suit it."""

import keras
import numpy as np
from keras import layers

import tfp_bdl as bdl
from tests import methods
from tfp_bdl import likelihoods

rng = np.random.default_rng(0)
ROWS = rng.normal(size=(7, 4)).astype("float32")
IMAGES = rng.normal(size=(7, 6, 6, 1)).astype("float32")
WORDS = {"size": ROWS, "colour": np.array([["red"], ["blue"], ["teal"]] * 3, object)[:7]}


def perturbed(model, likelihood, draws=20, scale=0.3, seed=0):
    """Draws scattered about the model's trainable weights."""
    noise = np.random.default_rng(seed).normal
    states = [noise(v.numpy(), scale, (draws, *v.shape)) for v in model.trainable_weights]
    return bdl.Posterior.from_chain(model, states, likelihood=likelihood)


def mlp(*ending, width=8):
    return keras.Sequential([keras.Input((4,)), layers.Dense(width, "tanh"), *ending])


def regression(likelihood=None):
    model = mlp(layers.Dense(2), bdl.layers.LearnedScale(0.3))
    return perturbed(model, likelihood or likelihoods.Normal()), ROWS


def frozen_backbone():
    backbone = keras.Sequential([layers.Conv2D(3, 3), layers.BatchNormalization()], trainable=False)
    backbone.trainable = False
    head = [layers.Flatten(), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((6, 6, 1)), backbone, *head])


def chains_on_a_backbone():
    model, likelihood = frozen_backbone(), likelihoods.Categorical(from_logits=False)
    return bdl.Posterior.merge([perturbed(model, likelihood, 5, seed=s) for s in range(3)]), IMAGES


def convolutional():
    body = [layers.Conv2D(3, 3, activation="tanh"), layers.Conv2D(1, 3)]
    model = keras.Sequential([keras.Input((6, 6, 1)), *body])
    return perturbed(model, likelihoods.Poisson(), 6), IMAGES


def mean_field():
    random = bdl.layers.MeanFieldDense(300, num_data=9, activation="silu", initial_scale=0.2)
    model = keras.Sequential([keras.Input((4,)), random, layers.Dense(1)])
    return bdl.Posterior.from_model(model, num_draws=9, likelihood=likelihoods.Laplace(0.1)), ROWS


def dropout():
    model = mlp(layers.Dropout(0.3), layers.Dense(2))
    return bdl.Posterior.from_model(model, num_draws=9, likelihood=likelihoods.Bernoulli()), ROWS


def weighted_ensemble():
    """Of two architectures, in turn, with a member that does not count."""
    likelihood = likelihoods.StudentT(0.2, df=3.5)
    models = [mlp(layers.Dense(1), width=width) for width in (3, 5, 3, 5, 3)]
    members = [bdl.Posterior.from_model(m, num_draws=1, likelihood=likelihood) for m in models]
    return bdl.Posterior.merge(members).reweight([1, 2, 3, 0, 5]), ROWS


def table_model(vocabulary=("red", "blue")):
    inputs = {"size": keras.Input((4,), name="size")}
    inputs["colour"] = keras.Input((1,), dtype="string", name="colour")
    codes = layers.StringLookup(vocabulary=list(vocabulary), output_mode="one_hot")(
        inputs["colour"]
    )
    scaler = layers.Normalization()
    scaler.adapt(3 * ROWS + 1)
    hidden = layers.Concatenate()([scaler(inputs["size"]), keras.ops.cast(codes, "float32")])
    hidden = layers.Dense(5, "tanh")(hidden)
    return keras.Model(inputs, {"price": layers.Dense(1)(hidden), "kind": layers.Dense(3)(hidden)})


def strings_and_heads():
    heads = {"price": likelihoods.Normal(0.5), "kind": likelihoods.Categorical()}
    return perturbed(table_model(), heads, 6), WORDS


def recurrent():
    body = [layers.Embedding(9, 3, mask_zero=True), layers.GRU(4), layers.Dense(3)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *body])
    tokens = np.int32([[1, 2, 0], [3, 8, 4], [5, 0, 0]])
    return perturbed(model, likelihoods.Categorical(), 4), tokens


def sde():
    model = keras.Sequential(
        [keras.Input((4,)), *methods.sde(gradient="reversible"), layers.Dense(1)]
    )
    return bdl.Posterior.from_model(model, num_draws=3, likelihood=likelihoods.Normal(0.2)), ROWS


@keras.saving.register_keras_serializable("tests")
class Residual(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.frozen, self.head = layers.Dense(4, "tanh", trainable=False), layers.Dense(1)

    def build(self, shape):
        self.frozen.build(shape)
        self.head.build(shape)

    def call(self, x):
        return self.head(self.frozen(x) + x)


def subclassed():
    model = Residual()
    model(ROWS)
    return perturbed(model, likelihoods.Normal(0.1)), ROWS


def laplace_of_last(chosen="last"):
    body = [layers.Conv2D(2, 2, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    head = [layers.Dense(4, "tanh"), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((6, 6, 1)), *body, *head])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return bdl.laplace(model, IMAGES, np.arange(7) % 3, layers=chosen, num_draws=5), IMAGES


def laplace_of_all():
    return laplace_of_last("all")


def swag():
    model, callback = mlp(layers.BatchNormalization(), layers.Dense(1)), bdl.callbacks.SWAG()
    model.compile("adam", likelihoods.Normal(0.3))
    model.fit(ROWS, ROWS[:, 0], epochs=3, callbacks=[callback], verbose=0)
    return callback.posterior(4, ROWS), ROWS


def other_families():
    """A head for each, so that one conversion serves them all."""
    heads = {
        "sales": (3, likelihoods.ZeroInflated(likelihoods.NegativeBinomial())),
        "spend": (3, likelihoods.ZeroInflated(likelihoods.LogNormal())),
        "time": (1, likelihoods.Tempered(likelihoods.Censored(likelihoods.LogNormal(0.3)), 2.0)),
        "stars": (4, likelihoods.Ordinal()),
        "place": (5, likelihoods.MultivariateNormal()),
    }
    inputs = keras.Input((4,))
    hidden = layers.Dense(3, "tanh")(inputs)
    outputs = {name: layers.Dense(width)(hidden) for name, (width, _) in heads.items()}
    outputs["stars"] = bdl.layers.LearnedOutputs(1)(outputs["stars"])
    likelihood = {name: each for name, (_, each) in heads.items()}
    return perturbed(keras.Model(inputs, outputs), likelihood, 6), ROWS


def wrapped():
    body = [layers.Reshape((2, 2)), layers.GRU(3, unroll=True, dropout=0.2), layers.Dense(1)]
    model = bdl.to_mean_field(
        keras.Sequential([keras.Input((4,)), *body]), num_data=9, layers="all", initial_scale=0.2
    )
    likelihood = likelihoods.Normal(0.1)
    return bdl.Posterior.from_model(model, num_draws=3, dropout=True, likelihood=likelihood), ROWS


CONVERTIBLE = [
    other_families,
    *(regression, chains_on_a_backbone, convolutional),
    *(mean_field, dropout, weighted_ensemble, laplace_of_all),
]
ALL = [*CONVERTIBLE, strings_and_heads, recurrent, sde, subclassed, swag, wrapped]


def summaries(prediction, level=0.9):
    """What `as_model` must give."""
    if isinstance(prediction, dict):
        pairs = ((head, summaries(each, level)) for head, each in prediction.items())
        return {f"{head}_{name}": value for head, own in pairs for name, value in own.items()}
    names = "mean", "stddev", "epistemic", "aleatoric"
    found = {name: getattr(prediction, name)() for name in names}
    if prediction.task == "regression":
        found["low"], found["high"] = prediction.interval(level)
    return found


def assert_agree(found, expected):
    assert set(found) == set(expected)
    for name, value in expected.items():
        assert found[name].shape == value.shape
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-4, err_msg=name)
