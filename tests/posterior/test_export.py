"""Exported posteriors, each run by its own runtime in a process that has never seen tfp_bdl."""

import functools

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import posteriors, runtimes
from tfp_bdl._data import ENCODED, Schema, read_table
from tfp_bdl._tables.features import Features
from tfp_bdl._tables.mixture_head import MixtureHead
from tfp_bdl._tables.network import TableNetwork
from tfp_bdl._units.wrapper import InUnits, Units

pytestmark = pytest.mark.slow


def in_large_units():
    """LiteRT's own softplus overflows at such a scale."""
    ending = layers.Dense(1), bdl.layers.LearnedScale(500.0)
    likelihood = bdl.likelihoods.Normal()
    return posteriors.perturbed(posteriors.mlp(*ending), likelihood), posteriors.ROWS


def gelu_and_celu():
    """Their operations are in the shared features, in the draws, and in the linearised network."""
    x = 2 * posteriors.ROWS
    hidden = [layers.Dense(4, "gelu", trainable=False), layers.Dense(4, "celu", trainable=False)]
    model = posteriors.mlp(*hidden, layers.Dense(4, "gelu"), layers.Dense(1))
    model.layers[0].trainable = False
    options = {"likelihood": bdl.likelihoods.Normal(0.5), "num_draws": 3}
    return bdl.laplace(model, x, x[:, 0], layers="all", **options), x


def standardised_inside():
    units = Units(
        {"0": {"shift": [2000.0] * 4, "scale": [30.0] * 4}},
        {"0": {"shift": [500.0, 0.0], "scale": [40.0, 40.0], "is_softplus": [False, True]}},
    )
    network = posteriors.mlp(layers.Dense(1), bdl.layers.LearnedScale(0.3))
    posterior = posteriors.perturbed(InUnits(network, units), bdl.likelihoods.Normal())
    return posterior, 2000 + 30 * posteriors.ROWS


def normal_mixture():
    model, likelihood = posteriors.mlp(layers.Dense(12)), bdl.likelihoods.NormalMixture(2)
    return posteriors.perturbed(model, likelihood), posteriors.ROWS


def table():
    x = np.where(posteriors.ROWS > 1, np.nan, posteriors.ROWS)
    schema = Schema.of(read_table(x), is_array=True, for_default_network=True)
    network = TableNetwork(
        Features.of(schema, schema.read(x)[ENCODED], 4), [8, 8], MixtureHead(1, 2)
    )
    return posteriors.perturbed(network, bdl.likelihoods.NormalMixture(2)), 2 * x


CONVERTIBLE = [*posteriors.CONVERTIBLE, gelu_and_celu, standardised_inside, normal_mixture, table]


@pytest.fixture(scope="module")
def case_of():
    """A source's served model, inputs and expected answers, made once for all the formats."""

    @functools.cache
    def make(source):
        keras.utils.set_random_seed(0)
        posterior, x = source()
        return posterior.as_model(), x, posteriors.summaries(posterior.predict(x))

    return make


@pytest.mark.parametrize(
    ("runtime", "sources"),
    [
        ("SavedModel", [*posteriors.ALL, normal_mixture]),
        ("LiteRT", [*CONVERTIBLE, in_large_units]),
        ("ONNX", CONVERTIBLE),
    ],
    ids=runtimes.ALL,
)
def test_the_runtime_gives_the_predictions(runtime, sources, case_of, tmp_path):
    models, inputs, expected = {}, {}, {}
    for source in sources:
        name = source.__name__
        models[name], inputs[name], expected[name] = case_of(source)
    for name, found in runtimes.run_exported(runtime, models, inputs, tmp_path).items():
        posteriors.assert_agree(found, expected[name])
