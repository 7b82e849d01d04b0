"""No method would keep a weight within bounds, so each refuses a bounded prior and a constraint."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import backends
from tests.backends import tf, tfd, tfp
from tfp_bdl import priors

X = np.linspace(-1, 1, 16, dtype="float32")[:, np.newaxis]
NORMAL = bdl.likelihoods.Normal(1.0)


class Own(priors.Prior):
    def __init__(self, make):
        self.make = make

    def distribution(self, dtype="float32"):
        return self.make()


class ByDensity(priors.Normal):
    """As a prior must be written on JAX."""

    def __init__(self, density):
        super().__init__()
        self.density = density

    def log_prob(self, weights):
        return keras.ops.sum(keras.ops.log(self.density(weights)))


def bell(weights, scale=1.0):
    return keras.ops.exp(-0.5 * (weights / scale) ** 2) / scale


def line(**options):
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, **options)])


def fit(kind, model, **options):
    model.compile(kind(num_data=16, **options), NORMAL)
    model.fit(X, X, verbose=0)


def fisher_scoring(model, **options):
    fit(bdl.optimizers.SGFS, bdl.optimizers.SGFS.prepare(model), alpha=2.0, **options)


def as_target(model, **options):
    backends.require_tensorflow()
    bdl.mcmc.ModelTarget(model, likelihood=NORMAL, **options)


METHODS = {
    "SGLD": lambda m, **o: fit(bdl.optimizers.SGLD, m, learning_rate=0.01, **o),
    "SGHMC": lambda m, **o: fit(bdl.optimizers.SGHMC, m, learning_rate=0.01, **o),
    "PSGLD": lambda m, **o: fit(bdl.optimizers.PSGLD, m, learning_rate=0.01, **o),
    "AutoSGHMC": lambda m, **o: fit(bdl.optimizers.AutoSGHMC, m, steps=100, **o),
    "SGFS": fisher_scoring,
    "sample": lambda m, **o: bdl.sample(m, X, X, likelihood=NORMAL, **o),
    "laplace": lambda m, **o: bdl.laplace(m, X, X, likelihood=NORMAL, **o),
    "ModelTarget": as_target,
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


@each_method
def test_each_method_refuses_a_bounded_prior(method):
    with pytest.raises(ValueError, match="density on all the real numbers"):
        method(line(), prior=ByDensity(lambda w: keras.ops.where(w > 0, bell(w), 0)))


@each_method
def test_each_method_refuses_a_constraint(method):
    with pytest.raises(ValueError, match=r"no constraint.*kernel"):
        method(line(kernel_constraint="non_neg"))


@backends.only_tensorflow
def test_mean_field_layers_refuse_a_bounded_prior():
    options = {"num_data": 16, "prior": Own(lambda: tfd.HalfNormal(1.0))}
    for make in (
        lambda: bdl.layers.MeanFieldDense(1, **options)(X),
        lambda: bdl.layers.MeanFieldConv1D(1, 1, **options)(X[np.newaxis]),
        lambda: bdl.layers.MeanField(keras.layers.Dense(1), **options)(X),
        lambda: bdl.to_mean_field(line(), **options),
    ):
        with pytest.raises(ValueError, match="density on all the real numbers"):
            make()


def test_the_initialisers_refuse_a_constraint():
    model = bdl.to_mean_field(line(), num_data=16)
    model.layers[0].kernel.constraint = keras.constraints.NonNeg()
    with pytest.raises(ValueError, match="no constraint"):
        bdl.initializers.iblm(model, X, X, likelihood=NORMAL)
    with pytest.raises(ValueError, match="no constraint"):
        bdl.initializers.map_estimate(model, X, X, likelihood=NORMAL, steps=1)


@pytest.mark.parametrize("is_built", [True, False])
def test_swag_refuses_a_constraint(is_built):
    layers = [keras.Input((1,))] * is_built + [keras.layers.Dense(1, kernel_constraint="non_neg")]
    model = keras.Sequential(layers)
    model.compile("sgd", NORMAL)
    with pytest.raises(ValueError, match=r"no constraint.*kernel"):
        model.fit(X, X, epochs=2, callbacks=[bdl.callbacks.SWAG()], verbose=0)
    assert not is_built or model.optimizer.iterations.numpy() == 0


def test_laplace_allows_a_constraint_on_weights_that_it_leaves_alone():
    model = keras.Sequential([line(kernel_constraint="non_neg"), keras.layers.Dense(1, name="end")])
    model(X)
    chosen = bdl.laplace(model, X, X, likelihood=NORMAL).settings["weights"]
    assert all("end" in path for path in chosen)


def even_mixture(*components):
    return tfd.Mixture(tfd.Categorical([0.0, 0.0]), components)


@pytest.mark.parametrize(
    ("prior", "is_bounded"),
    [
        (Own(lambda: tfd.HalfNormal(1.0)), True),
        (Own(lambda: tfd.Exponential(1.0)), True),
        (Own(lambda: tfd.LogNormal(0.0, 1.0)), True),
        (Own(lambda: tfd.Uniform(-5.0, 5.0)), True),
        (Own(lambda: tfp.bijectors.Scale(-1.0)(tfd.Gamma(2.0, 1.0))), True),
        (Own(lambda: tfd.Poisson(1.0)), True),
        (Own(lambda: even_mixture(tfd.Deterministic(0.0), tfd.Normal(0.0, 1.0))), True),
        (ByDensity(lambda w: keras.ops.cast(abs(w) < 3, w.dtype)), True),
        (Own(lambda: tfd.Gumbel(0.0, 1.0)), False),
        (Own(lambda: tfd.Horseshoe(1.0)), False),
        (Own(lambda: tfd.Cauchy(tf.constant([0.0]), 1.0)), False),
        (Own(lambda: tfp.bijectors.Log()(tfd.Gamma(2.0, 1.0))), False),
        (Own(lambda: even_mixture(tfd.Normal(0.0, 1e-3), tfd.Normal(0.0, 1.0))), False),
        (ByDensity(lambda w: bell(w, 0.1) + bell(w, 0.01)), False),  # It underflows far out.
        (ByDensity(keras.ops.ones_like), False),
    ],
)
def test_which_priors_are_bounded(prior, is_bounded):
    variables = line().weights
    if is_bounded:
        with pytest.raises(ValueError, match="bounded or discrete"):
            priors.resolve({"kernel": priors.Normal(), "bias": prior}, variables)
    else:
        assert priors.resolve(prior, variables) == [prior, prior]
