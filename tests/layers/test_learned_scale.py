import keras
import numpy as np
import pytest

import tfp_bdl as bdl


def test_training_finds_each_outputs_noise_level():
    y = np.random.default_rng(0).normal(size=(500, 2)) * [0.2, 3.0]
    model = keras.Sequential([keras.Input((2,)), bdl.layers.LearnedScale()])
    schedule = keras.optimizers.schedules.CosineDecay(0.2, 300)
    model.compile(keras.optimizers.Adam(schedule), bdl.likelihoods.Normal(), steps_per_execution=50)
    model.fit(bdl.batches(0 * y, y, batch_size=500).repeat(300), shuffle=False, verbose=0)
    np.testing.assert_allclose(model.layers[0].scale, np.sqrt(np.mean(y**2, axis=0)), rtol=0.01)


@pytest.mark.parametrize("scale", [1e-3, 0.3, 200.0])
def test_the_initial_scale_survives_half_precision(scale):
    outputs = bdl.layers.LearnedScale(scale, dtype="mixed_bfloat16")(np.ones((2, 5, 3), "float32"))
    distribution = bdl.likelihoods.Normal().distribution(outputs)
    np.testing.assert_allclose(distribution.stddev(), np.full((2, 5, 3), scale), rtol=1e-4)
    np.testing.assert_array_equal(distribution.mean(), 1)


def test_the_reprs_show_the_arguments():
    assert repr(bdl.layers.LearnedScale(0.5)) == "LearnedScale(initial_scale=0.5)"
    assert repr(bdl.layers.LearnedOutputs(3)) == "LearnedOutputs(count=3)"
