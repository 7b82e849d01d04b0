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
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Makes several CPU devices, which is possible only before the backend starts."""
    if session.config.pluginmanager.has_plugin("dsession"):
        return  # xdist's controller runs no test, so it need not import a backend.
    if _backend() == "jax":
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
    else:
        import tensorflow as tf

        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 3
        )
        _turn_off_autotuning(tf)
    gc.set_threshold(50_000)  # Tracing makes many objects, and few of them are garbage yet.


def _turn_off_autotuning(tf):
    """On a busy machine, freeing an autotuned iterator can wait a minute for the tuner's thread."""
    options = tf.data.Options()
    options.autotune.enabled = False
    prepare = tf.data.Dataset._apply_debug_options  # Each new iterator calls it.
    tf.data.Dataset._apply_debug_options = lambda self: prepare(self).with_options(options)


def _backend():
    import keras

    return keras.backend.backend()


@pytest.fixture(autouse=True, scope="module")
def _fresh_module():
    """Freezes what earlier files left, so that each collection scans only this file's objects."""
    import keras

    keras.utils.set_random_seed(0)
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_keras():
    """Frees the last test's graphs, and resets Keras's seed and dtypes."""
    import keras

    gc.collect()
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True, scope="module")
def _quick_compiling_of_solvers(request):
    """On JAX each solve of an SDE compiles a new loop, and optimising it takes most of a test."""
    if _backend() == "jax":
        import jax

        jax.config.update("jax_disable_most_optimizations", "sde" in request.module.__name__)


@pytest.fixture
def has_64_bits():
    """JAX has float64 off by default."""
    from tests import tensors

    with tensors.with_64_bits():
        yield


# What a test may ask for itself that JAX lacks, if TensorFlow is not installed or not the backend.
_OF_TENSORFLOW = {"__getattr__", "distribution", "posteriors", "priors"}
_OF_TENSORFLOW |= {f"{a}_{b}" for a in ("kernel", "bias") for b in ("posterior", "prior")}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On JAX a test is skipped where it asks for TensorFlow, but fails where the package does."""
    try:
        return (yield)
    except (ImportError, NotImplementedError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        ours = [f.f_code.co_name for f in frames if f.f_globals["__name__"].startswith("tfp_bdl")]
        has_own_likelihood = ("_distribution_at", "for_tfp") in itertools.pairwise(ours)
        is_asked_for = not ours or ours[0] in _OF_TENSORFLOW or has_own_likelihood
        if _backend() == "jax" and is_asked_for and "tensorflow" in str(error).lower():
            pytest.skip("needs TensorFlow")
        raise
