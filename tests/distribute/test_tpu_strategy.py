"""Each method traces through TensorFlow's own `TPUStrategy`, whose cores are logical CPUs here.

Nothing is compiled or run, and no TPU is looked for.
"""

import functools
from types import SimpleNamespace

import keras
import pytest
import tensorflow as tf

import tfp_bdl as bdl
from tests import methods
from tests.methods import X, Y
from tfp_bdl._keras import fitting
from tfp_bdl._posterior.running import Runner

pytestmark = pytest.mark.slow


class CoresOnCpus(tf.tpu.experimental.DeviceAssignment):
    """A row of one-core chips, with each replica's variables on a CPU."""

    def __init__(self, cores):
        places = [[core, 0, 0, 0] for core in range(cores)]
        row = tf.tpu.experimental.Topology(mesh_shape=[cores, 1, 1, 1], device_coordinates=[places])
        super().__init__(row, [[place] for place in places])

    def tpu_device(self, replica=0, logical_core=0, job=None):
        return f"/job:{job}/replica:0/task:0/device:CPU:{replica}"


@functools.cache
def tpu(cores):
    names = [f"/job:localhost/replica:0/task:0/device:TPU:{core}" for core in range(cores)]
    system = tf.tpu.experimental.TPUSystemMetadata(
        cores, 1, cores, None, [SimpleNamespace(name=name) for name in names]
    )
    described = SimpleNamespace(get_tpu_system_metadata=lambda: system)
    return tf.distribute.TPUStrategy(described, CoresOnCpus(cores))


def operations(function):
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for each in graph.library.function for node in each.node_def)]


def replica_counts(function):
    """Of each TPU program in a trace."""
    programs = [node for node in operations(function) if node.op == "TPUReplicateMetadata"]
    return [node.attr["num_replicas"].i for node in programs]


def training_step(model):
    strategy = model.distribute_strategy
    data = bdl.batches(X, Y, batch_size=8, drop_remainder=True).repeat()
    spec = strategy.experimental_distribute_dataset(data).element_spec
    fitting.build_for(model, spec)

    @tf.function(autograph=False)
    def step(batch):
        return strategy.run(model.train_step, (batch,))

    return step.get_concrete_function(spec)


def prediction(model, monkeypatch, **options):
    """The trace that `predict` is about to run."""

    class TracedError(Exception):
        pass

    def trace_only(runner, stack, x, features):
        call = tf.function(lambda: run(runner, stack, x, features), autograph=False)
        raise TracedError(call.get_concrete_function())

    run = Runner.__call__
    monkeypatch.setattr(Runner, "__call__", trace_only)
    with pytest.raises(TracedError) as caught:
        bdl.Posterior.from_model(model, num_draws=1, **options).predict(X[:8], verbose=0)
    return caught.value.args[0]


def assert_trains_on_both_cores(model):
    step = training_step(model)
    assert replica_counts(step) == [2]
    assert "CrossReplicaSum" in {node.op for node in operations(step)}


@pytest.fixture(autouse=True)
def _bfloat16():
    keras.config.set_dtype_policy("mixed_bfloat16")


@pytest.mark.parametrize("name", methods.OPTIMIZERS)
def test_each_optimizer_trains(name):
    with tpu(2).scope():
        model = methods.compiled(methods.OPTIMIZERS[name]())
    assert_trains_on_both_cores(model)


@pytest.mark.parametrize("name", methods.RANDOM_LAYERS)
def test_each_random_layer_trains(name):
    with tpu(2).scope():
        model = methods.compiled("sgd", methods.RANDOM_LAYERS[name]())
    assert_trains_on_both_cores(model)


@pytest.mark.parametrize("name", [None, "local", "convolution", "sde"])
def test_each_kind_of_layer_predicts(name, monkeypatch):
    """The optimizer, the estimator and the SDE's gradient matter only in training."""
    with tpu(2).scope():
        model = methods.compiled("sgd", methods.RANDOM_LAYERS[name]() if name else [])
    assert replica_counts(prediction(model, monkeypatch)) == [2]


@pytest.mark.parametrize("cores", [1, 2])
def test_monte_carlo_dropout_predicts_on_the_tpu_even_with_one_core(cores, monkeypatch):
    with tpu(cores).scope():
        model = methods.compiled("sgd", [keras.layers.Dropout(0.5)])
    assert replica_counts(prediction(model, monkeypatch, dropout=True)) == [cores]
