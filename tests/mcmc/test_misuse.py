"""Uses of the kernels that would give wrong draws without a word."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfp_bdl as bdl

pytestmark = pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")
CENTRE = 1e5


def kernel():
    return bdl.mcmc.StochasticGradientLangevinDynamics(
        lambda x: -(((x - CENTRE) / 0.03) ** 2) / 2, step_size=5e-5, seed=0
    )


def test_rounding_that_rivals_the_step_is_pointed_out():
    def run(dtype):
        chain = tf.function(tfp.mcmc.sample_chain, autograph=False)
        options = {"trace_fn": None, "return_final_kernel_results": True}
        return chain(200, tf.constant(CENTRE, dtype), kernel=kernel(), **options)

    with pytest.warns(bdl.BayesWarning, match="float32 values near 1e.05"):
        kernel().bootstrap_results(np.float32(CENTRE))
    with pytest.warns(bdl.BayesWarning, match="Use float64"):
        assert not bdl.mcmc.check_chain(run(tf.float32))
    kernel().bootstrap_results(np.float64(CENTRE))
    assert bdl.mcmc.check_chain(run(tf.float64))


@pytest.mark.parametrize("name", ["SimpleStepSizeAdaptation", "DualAveragingStepSizeAdaptation"])
def test_tfps_adaptation_is_refused(name):
    adapting = getattr(tfp.mcmc, name)(kernel(), num_adaptation_steps=5)
    with pytest.raises(TypeError, match=f"`{name}` cannot tune"):
        tfp.mcmc.sample_chain(5, np.float64(CENTRE), kernel=adapting, trace_fn=None)
