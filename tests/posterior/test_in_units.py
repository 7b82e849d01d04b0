"""A posterior that standardises inside serves, exports and gives weights in the user's units."""

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import posteriors
from tests.backends import only_tensorflow, tf
from tfp_bdl._units.wrapper import InUnits, Units

X = 2000 + 30 * posteriors.ROWS
UNITS = Units(
    {"0": {"shift": [2000.0] * 4, "scale": [30.0] * 4}},
    {"0": {"shift": [500.0, 0.0], "scale": [40.0, 40.0], "is_softplus": [False, True]}},
)


def declared():
    return posteriors.mlp(layers.Dense(1), bdl.layers.LearnedScale(0.3))


def in_units(network):
    if network(X).shape[-1] == 2:
        return posteriors.perturbed(InUnits(network, UNITS), bdl.likelihoods.Normal(), 4)
    model = InUnits(network, Units(UNITS.inputs))
    return posteriors.perturbed(model, bdl.likelihoods.Normal(0.1), 4)


@only_tensorflow
@pytest.mark.parametrize("make", [declared, posteriors.Residual])
def test_an_export_needs_no_signature(make, tmp_path):
    posterior = in_units(make())
    posterior.as_model().export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    posteriors.assert_agree(loaded.serve(X), posteriors.summaries(posterior.predict(X)))


def test_a_served_model_has_the_networks_inputs_and_can_be_saved(tmp_path):
    posterior = in_units(declared())
    (served := posterior.as_model()).save(tmp_path / "a.keras")
    assert served.input.shape == (None, 4)
    found = keras.saving.load_model(tmp_path / "a.keras").predict(X, verbose=0)
    posteriors.assert_agree(found, posteriors.summaries(posterior.predict(X)))


def test_a_draws_weights_are_for_the_users_own_model():
    posterior, model = in_units(declared()), declared()
    model.set_weights(posterior.get_weights(2))
    np.testing.assert_allclose(model(X), posterior.predict_draws(X)[2], 1e-4)


def test_weights_that_cannot_hold_the_units_are_refused():
    posterior = in_units(keras.Sequential([keras.Input((4,)), layers.Dense(1, use_bias=False)]))
    with pytest.raises(ValueError, match="no weights of the model alone"):
        posterior.get_weights(0)
