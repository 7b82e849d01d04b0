"""Exported posteriors, each run by its own runtime in a process that has never seen tfp_bdl."""

import functools
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfp_bdl as bdl
from tests import posteriors, problems
from tfp_bdl._data import ENCODED, Schema, read_table
from tfp_bdl._tables.features import Features
from tfp_bdl._tables.mixture_head import MixtureHead
from tfp_bdl._tables.network import TableNetwork
from tfp_bdl._units.wrapper import InUnits, Units

pytestmark = pytest.mark.slow

RUN = """
import pathlib, pickle, sys
{}
folder = pathlib.Path(sys.argv[1])
inputs = pickle.loads((folder / "inputs").read_bytes())
results = {{name: run(str(folder / name), x) for name, x in inputs.items()}}
assert not set({}) & set(sys.modules)
(folder / "results").write_bytes(pickle.dumps(results))
"""
TENSORFLOW = """
import tensorflow as tf
def run(path, x):
    signature = tf.saved_model.load(path).signatures["serving_default"]
    names = signature.structured_input_signature[1]
    feeds = x if isinstance(x, dict) else dict.fromkeys(names, x)
    return {k: v.numpy() for k, v in signature(**tf.nest.map_structure(tf.constant, feeds)).items()}
"""
LITERT = """
from ai_edge_litert.interpreter import Interpreter
def run(path, x):
    runner = Interpreter(path + ".tflite").get_signature_runner()
    return runner(**dict.fromkeys(runner.get_input_details(), x))
"""
ONNX = """
import onnxruntime
def run(path, x):
    session = onnxruntime.InferenceSession(path + ".onnx")
    values = session.run(None, {session.get_inputs()[0].name: x})
    return {output.name: value for output, value in zip(session.get_outputs(), values)}
"""


def saved_model(served, path):
    served.export(path, verbose=False)


def litert(served, path):
    built_in = {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]}
    served.export(f"{path}.tflite", format="litert", verbose=False, target_spec=built_in)


def onnx(served, path):
    served.export(f"{path}.onnx", format="onnx", verbose=False)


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
    ("export", "runtime", "sources", "absent"),
    [
        (saved_model, TENSORFLOW, [*posteriors.ALL, normal_mixture], ["tensorflow_probability"]),
        (litert, LITERT, [*CONVERTIBLE, in_large_units], ["tensorflow"]),
        (onnx, ONNX, CONVERTIBLE, ["tensorflow"]),
    ],
    ids=["SavedModel", "LiteRT", "ONNX"],
)
def test_the_runtime_gives_the_predictions(export, runtime, sources, absent, case_of, tmp_path):
    inputs, expected = {}, {}
    for source in sources:
        name = source.__name__
        served, inputs[name], expected[name] = case_of(source)
        export(served, tmp_path / name)
    (tmp_path / "inputs").write_bytes(pickle.dumps(inputs))
    ended = problems.run_python(RUN.format(runtime, ["tfp_bdl", *absent]), tmp_path)
    assert ended.returncode == 0, ended.stderr
    for name, found in pickle.loads((tmp_path / "results").read_bytes()).items():
        posteriors.assert_agree(found, expected.pop(name))
    assert not expected
