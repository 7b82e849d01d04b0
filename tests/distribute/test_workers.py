"""Two real workers on loopback. Each is seeded differently, as unseeded scripts would be."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfp_bdl as bdl
from tests import methods, problems, processes, scripts
from tests.methods import X, Y


def results(folder):
    return [dict(np.load(folder / f"worker-{index}.npz")) for index in range(2)]


@pytest.mark.slow
def test_a_chain_survives_the_death_of_a_worker_and_is_that_of_one_device(tmp_path):
    ports = processes.free_ports(2)
    chief = processes.start(scripts.sampling_worker, tmp_path, ports, 0, 0, None)
    assert processes.run(scripts.sampling_worker, tmp_path, ports, 1, 1, 8) == processes.KILLED
    chief.kill()  # As a scheduler does, which restarts the whole job.
    chief.join()
    assert bdl.Posterior.load(tmp_path / "samples").steps == [3, 4, 7, 8]

    ports = processes.free_ports(2)
    workers = [
        processes.start(scripts.sampling_worker, tmp_path, ports, index, 2 + index, None)
        for index in range(2)
    ]
    assert [processes.finish(worker) for worker in workers] == [0, 0]

    keras.utils.set_random_seed(0)
    _, collector, history = scripts.sample(tf.distribute.get_strategy(), tmp_path / "alone")
    stored, expected = bdl.Posterior.load(tmp_path / "samples"), collector.posterior
    assert stored.steps == expected.steps == [3, 4, 7, 8, 11, 12, 15]
    np.testing.assert_allclose(*map(methods.all_weights, (stored, expected)), atol=1e-5)
    first, second = results(tmp_path)
    for name in ("kernel", "outputs", "val_loss"):
        np.testing.assert_array_equal(first[name], second[name])
    np.testing.assert_allclose(first["outputs"], expected.predict_draws(X), atol=1e-5)
    np.testing.assert_allclose(first["val_loss"], history["val_loss"][2:], atol=1e-5)
    assert first["is_chief"] and first["files_written"]
    assert not second["is_chief"] and not second["files_written"]
    assert "On the chief: `directory` already holds" in str(second["refusal"])


@pytest.mark.slow
def test_the_other_methods_keep_the_workers_identical(tmp_path):
    ports = processes.free_ports(2)
    workers = [processes.start(scripts.training_worker, tmp_path, ports, i) for i in range(2)]
    assert [processes.finish(worker) for worker in workers] == [0, 0]
    first, second = results(tmp_path)
    np.testing.assert_equal(first, second)
    alone = scripts.train_other_methods(tf.distribute.get_strategy())
    for name in ("VSGD", "SGFS", "AutoSGHMC"):
        np.testing.assert_allclose(first[name], alone[name], atol=1e-5)


def test_on_one_host_prepare_allows_a_first_batch_that_splits_unevenly():
    with methods.mirrored(2).scope():
        model = bdl.distribute.prepare(methods.compiled("sgd"))
    problems.fit(model, bdl.batches(X, Y, batch_size=23))
    assert model.optimizer.iterations.numpy() == 2
    assert bdl.distribute.is_chief(model)
    with pytest.raises(TypeError, match="`model` must be a Keras model"):
        bdl.distribute.prepare(methods.mirrored(2))
