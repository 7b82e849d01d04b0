"""Saving to an address and loading from it, on fsspec's file system in memory."""

import gc
import pickle
import signal
import sys
import tempfile
from pathlib import Path

import fsspec
import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, processes
from tfp_bdl import Posterior

ADDRESS = "memory://bucket/run"


@pytest.fixture(autouse=True)
def bucket():
    system = fsspec.filesystem("memory")
    yield system
    if system.exists("/bucket"):
        system.rm("/bucket", recursive=True)


@pytest.fixture
def staged(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("tfp_bdl-*"))


@pytest.fixture(scope="module")
def pair():
    def one():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
        return Posterior.from_model(model, num_draws=1, likelihood=bdl.likelihoods.Categorical())

    return Posterior.merge([one(), one()]), one()


def assert_same(found, expected):
    assert found.chains == expected.chains
    np.testing.assert_array_equal(methods.all_weights(found), methods.all_weights(expected))


def test_the_copy_of_a_killed_process_is_removed_and_that_of_a_running_one_is_not(pair, staged):
    code = """
import sys, tempfile
from tests import processes
from tfp_bdl._store.files import Staging
tempfile.tempdir = sys.argv[1]
copy = Staging()
processes.die()
"""
    pair[0].save(ADDRESS)
    loaded = Posterior.load(ADDRESS)
    in_use = staged()
    assert processes.run_python(code, tempfile.tempdir).returncode == -signal.SIGKILL
    assert len(staged()) == 2
    pair[1].save(ADDRESS + "-other")
    assert staged() == in_use
    assert_same(loaded, pair[0])


def test_it_comes_back_and_its_copy_lasts_as_long_as_its_draws(pair, staged):
    pair[0].save(ADDRESS + "/")
    assert not staged()
    part = Posterior.load(ADDRESS)[1:]
    gc.collect()
    assert_same(part, pair[0][1:])
    np.testing.assert_allclose(*(each.predict(methods.X).mean() for each in (part, pair[0][1:])))
    pickled = pickle.dumps(part)
    assert len(staged()) == 1
    del part
    gc.collect()
    assert not staged()
    assert_same(pickle.loads(pickled), pair[0][1:])


def test_overwriting_is_asked_for_and_removes_only_the_old_chains(pair, bucket):
    pair[0].save(ADDRESS)
    bucket.pipe(f"{ADDRESS}/notes.txt", b"mine")
    with pytest.raises(FileExistsError, match=f"overwrite=True.*{ADDRESS}"):
        pair[1].save(ADDRESS)
    Posterior.load(ADDRESS)[:1].save(ADDRESS, overwrite=True)
    assert_same(Posterior.load(ADDRESS), pair[0][:1])
    names = sorted(Path(name).name[:6] for name in bucket.ls(ADDRESS, detail=False))
    assert names == ["chain-", "notes.", "poster"]


@pytest.mark.parametrize("failing", ["draw-", "posterior.json"])
def test_an_upload_that_fails_leaves_the_old_posterior(failing, pair, bucket, staged, monkeypatch):
    def put_file(system, source, target, **_):
        if failing in target:
            system.pipe(target, b"half")
            raise OSError("The line is down.")
        put(system, source, target)

    pair[0].save(ADDRESS)
    put, before = type(bucket).put_file, bucket.find(ADDRESS)
    monkeypatch.setattr(type(bucket), "put_file", put_file)
    with pytest.raises(OSError, match="line is down"):
        pair[1].save(ADDRESS, overwrite=True)
    assert not staged()
    assert failing != "draw-" or bucket.find(ADDRESS) == before
    assert_same(Posterior.load(ADDRESS), pair[0])


def test_a_chain_that_cannot_be_listed_is_not_taken_for_a_damaged_one(pair, bucket, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("No listing.")

    pair[0].save(ADDRESS)
    monkeypatch.setattr(type(bucket), "ls", refuse)
    with pytest.raises(PermissionError, match="No listing"):
        Posterior.load(ADDRESS, skip_damaged=True)


def test_faults_name_the_address(pair, bucket, staged):
    with pytest.raises(FileNotFoundError, match=f"{ADDRESS} holds no samples"):
        Posterior.load(ADDRESS)
    pair[0].save(ADDRESS)
    with pytest.raises(NotADirectoryError, match="is a file"):
        pair[0].save(f"{ADDRESS}/posterior.json")
    bucket.pipe(bucket.glob(f"{ADDRESS}/*/draw-*")[0], b"cut")
    with pytest.raises(ValueError, match=f"{ADDRESS}/chain-.* is truncated"):
        Posterior.load(ADDRESS)
    assert not staged()
    with pytest.warns(bdl.BayesWarning, match="truncated"):
        assert len(Posterior.load(ADDRESS, skip_damaged=True)) == 1


@pytest.mark.parametrize(
    ("path", "fault"),
    [(Path(ADDRESS), "as a string"), ("nowhere://a", "fsspec knows"), ("memory://", "a name")],
)
def test_a_bad_address_is_refused(path, fault, pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for action in (pair[1].save, Posterior.load):
        with pytest.raises(ValueError, match=fault):
            action(path)
    assert not list(tmp_path.iterdir())


def test_an_address_is_a_name_and_no_pattern(pair, bucket):
    address, lookalike = "memory://bucket/units=[32,32]*", "memory://bucket/units=3"
    pair[0].save(lookalike)
    pair[0].save(address)
    pair[1].save(address, overwrite=True)
    assert_same(Posterior.load(address), pair[1])
    assert_same(Posterior.load(lookalike), pair[0])
    assert len(bucket.ls(address)) == 2  # The manifest, and the one chain.


def test_saving_to_an_object_store_makes_no_bucket(pair, bucket, monkeypatch):
    def put_file(system, file, path, **_):
        system.pipe(path, Path(file).read_bytes())

    made = []
    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda _: (bucket, "/bucket/run"))
    monkeypatch.setattr(type(bucket), "makedirs", lambda *path, **_: made.append(path))
    monkeypatch.setattr(type(bucket), "put_file", put_file)
    pair[1].save("s3://bucket/run")
    assert_same(Posterior.load("s3://bucket/run"), pair[1])
    assert not made


def test_a_collector_stays_local():
    with pytest.raises(ValueError, match="local or mounted disk"):
        bdl.callbacks.SampleCollector(directory=ADDRESS)


def test_without_fsspec_the_error_names_the_extra(pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match="extra `remote`"):
        pair[1].save(ADDRESS)
