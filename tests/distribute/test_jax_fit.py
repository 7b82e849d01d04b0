"""`fit` on two real JAX processes on loopback, against the same script on one device."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import fit_scripts, methods, processes
from tests.backends import ON_JAX
from tests.methods import SIZE, X, Y

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ON_JAX, reason="needs JAX")]


def results(folder):
    return [dict(np.load(folder / f"process-{index}.npz")) for index in range(2)]


def test_a_chain_survives_the_death_of_either_process_and_is_that_of_one_device(tmp_path):
    for seed, victim, step in [(0, 1, 5), (2, 0, 11)]:
        codes = processes.run_on_jax(fit_scripts.sample_until_killed, tmp_path, seed, victim, step)
        assert codes[victim] == processes.KILLED
    # The number of devices may change between starts.
    assert processes.run_on_jax(fit_scripts.sample_until_killed, tmp_path, 4, devices=2) == [0, 0]

    keras.utils.set_random_seed(0)
    _, collector, history = fit_scripts.sample(tmp_path / "alone")
    stored, expected = bdl.Posterior.load(tmp_path / "samples"), collector.posterior
    assert stored.steps == expected.steps == [3, 4, 7, 8, 11, 12, 15]
    np.testing.assert_allclose(*map(methods.all_weights, (stored, expected)), atol=1e-5)
    first, second = results(tmp_path)
    for outputs in (first["outputs"], second["outputs"], first["loaded"]):
        np.testing.assert_allclose(outputs, expected.predict_draws(X), atol=1e-5)
    np.testing.assert_allclose(second["val_loss"], history["val_loss"][3:], atol=1e-5)
    assert first["is_chief"] and first["files_written"]
    assert not second["is_chief"] and not second["files_written"]


def test_other_methods_and_data_give_the_result_of_one_device_or_are_refused(tmp_path):
    assert processes.run_on_jax(fit_scripts.train_in_other_ways, tmp_path) == [0, 0]
    keras.utils.set_random_seed(0)
    expected = fit_scripts.train_other_methods()
    on_all_rows = fit_scripts.sgld_draws(bdl.batches(X, Y, batch_size=SIZE))
    first, second = results(tmp_path)
    np.testing.assert_allclose(second.pop("independent"), on_all_rows, atol=1e-5)
    np.testing.assert_equal(first, second)
    assert len(first) == len(expected) + 4
    for name, values in first.items():
        np.testing.assert_allclose(values, expected.get(name, on_all_rows), atol=1e-4, err_msg=name)
