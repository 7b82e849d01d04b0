"""`sample` on two processes over loopback. Their scripts, in shared_runs.py, check things too."""

import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, processes, shared_runs
from tests.backends import ON_JAX, only_jax
from tests.shared_runs import STEPS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def alone():
    return methods.all_weights(shared_runs.sample())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("jobs")
    assert processes.run_on_jax(shared_runs.first_job, path) == [None, processes.KILLED]
    assert processes.run_on_jax(shared_runs.second_job, path) == [processes.KILLED, None]
    return path


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4)


def two_chains(weights):
    return weights[: 2 * len(weights) // 3]


@only_jax
def test_four_devices_each_run_a_chain_and_give_the_same_draws(tmp_path, alone):
    assert processes.run_on_jax(shared_runs.on_four_devices, tmp_path, count=1, devices=4) == [0]
    assert_close(np.load(tmp_path / "weights.npy")[: len(alone)], alone)


@only_jax
def test_each_process_runs_its_share_and_gets_the_posterior_of_one(folder):
    expected = shared_runs.with_pilots(0)
    first, second = (np.load(folder / f"pilots-{index}.npz") for index in range(2))
    for name in ("outputs", "temperature", "optimized"):
        assert_close(first[name], expected[name])
    for name in ("outputs", "temperature", "optimized", "ids"):
        np.testing.assert_array_equal(first[name], second[name])
    assert len(expected["steps"]) == 4 + 3  # The pilots and the chains.
    assert [len(first["steps"]), len(second["steps"])] == [2 + 2, 2 + 1]
    assert first["steps"].sum() + second["steps"].sum() == sum(expected["steps"])
    assert "Sampling 3 chains" in str(first["printed"])
    assert not str(second["printed"])


@only_jax
def test_a_shared_directory_survives_a_kill(folder, alone):
    first, second = (np.load(folder / f"second-{index}.npz") for index in range(2))
    assert 0 < second["steps"] < STEPS
    loaded = methods.all_weights(bdl.Posterior.load(folder / "disk"))
    for found in (first["resumed"], second["resumed"], loaded):
        assert_close(found, alone)


@only_jax
def test_a_bucket_survives_a_kill_of_the_chief_and_resumes_on_one_process(folder, alone):
    address = f"folder://{folder}/bucket"
    assert 0 < len(bdl.Posterior.load(address)) < len(alone)
    for found in (shared_runs.sample(directory=address), bdl.Posterior.load(address)):
        assert_close(methods.all_weights(found), alone)


def test_workers_that_split_each_batch_share_a_directory(tmp_path, alone):
    if ON_JAX:
        codes = processes.run_on_jax(shared_runs.jax_worker, tmp_path, devices=2)
    else:
        work, ports = shared_runs.tensorflow_worker, processes.free_ports(2)
        workers = [processes.start(work, tmp_path, ports, index) for index in range(2)]
        codes = list(map(processes.finish, workers))
    assert codes == [0, 0]
    for index in range(2):
        assert_close(np.load(tmp_path / f"{index}.npy"), two_chains(alone))
    assert_close(methods.all_weights(bdl.Posterior.load(tmp_path / "run")), two_chains(alone))
