"""Settings for the tests and the doctests."""

import gc
import itertools
import os
import traceback

# Tiny models gain nothing from threads, and the suite runs a process per core.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import keras
import pytest

# For the tests of several devices. It can be done only before the backend starts.
if keras.backend.backend() == "jax":
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
else:
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
    )

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Frees each test's graphs and iterators as it ends; left for later, that can block a minute.

    What survives is frozen, so that the next collection has only the next test's objects to scan.
    """
    gc.collect()
    gc.freeze()
    return (yield)


# What a test may ask for itself that JAX lacks, if TensorFlow is not installed or not the backend.
_OF_TENSORFLOW = {"__getattr__", "refuse", "distribution", "posteriors", "priors"}
_OF_TENSORFLOW |= {f"{a}_{b}" for a in ("kernel", "bias") for b in ("posterior", "prior")}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On JAX a test is skipped where it asks for TensorFlow, but fails where the package does."""
    try:
        return (yield)
    except (ImportError, NotImplementedError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        ours = [f.f_code.co_name for f in frames if f.f_globals["__name__"].startswith("tfp_bdl")]
        has_own_likelihood = ("_law", "for_tfp") in itertools.pairwise(ours)
        is_asked_for = not ours or ours[0] in _OF_TENSORFLOW or has_own_likelihood
        if keras.backend.backend() == "jax" and is_asked_for and "tensorflow" in str(error).lower():
            pytest.skip("needs TensorFlow")
        raise
