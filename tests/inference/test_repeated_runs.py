"""A run of `sample` leaves no compiled code and no warning behind, however many came before."""

import gc
import sys

import keras
import numpy as np
import psutil
import pytest

import tfp_bdl as bdl
from tests.backends import only_tensorflow
from tfp_bdl._backend import compiling


@only_tensorflow
@pytest.mark.skipif(sys.platform != "linux", reason="It counts Linux's memory maps.")
@pytest.mark.filterwarnings("ignore:Each chain")
def test_a_finished_run_keeps_no_machine_code_mapped():
    def executable_maps_after_a_run(width):
        model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(1)])
        x = np.random.default_rng(0).normal(size=(20, width))
        noise = bdl.likelihoods.Normal(1.0)
        bdl.sample(model, x, x[:, 0], likelihood=noise, chains=1, epochs=40, seed=0, verbose=0)
        gc.collect()
        return sum("x" in each.perms for each in psutil.Process().memory_maps(grouped=False))

    first, _, last = map(executable_maps_after_a_run, (2, 3, 4))
    assert last - first < 10


@only_tensorflow
def test_tracing_once_for_each_run_is_not_reported_as_retracing(caplog):
    for _ in range(7):
        compiling.jit(lambda: keras.ops.ones(1))()
    assert "retracing" not in caplog.text

    by_value = compiling.jit(keras.ops.ones)
    for size in range(7):
        by_value(size)
    assert "retracing" in caplog.text
