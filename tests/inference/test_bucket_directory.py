"""`sample` with a bucket's address as its `directory`."""

import itertools
import shutil
import time

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods
from tests.shared_runs import FolderSystem, checkpointing_always, make, sample
from tfp_bdl._chain import Checkpoint
from tfp_bdl._store import Store, read_arrays

pytestmark = pytest.mark.filterwarnings("ignore:Chain 1 diverged")


def run(directory, **options):
    """The second chain is dropped at the end, which removes its draws."""
    offsets = itertools.cycle([0.0, 50.0])

    def model():
        return keras.Sequential([make(), keras.layers.Rescaling(1.0, [next(offsets), 0.0, 0.0])])

    return sample(model, directory=directory, chains=2, **options)


def assert_same(found, expected):
    assert found.steps == expected.steps
    np.testing.assert_allclose(*map(methods.all_weights, (found, expected)), atol=2e-4)


def headers_of(path):
    """Of a store that holds whole files, and every draw that its checkpoints count."""
    if not Store(path).exists():
        return []
    assert Store(path).read_start()
    headers = []
    for folder in Store(path).folders():
        assert folder.description
        for file in folder.path.glob("[!.]*.npz"):
            read_arrays(file)
        headers.append(header := Checkpoint(folder.path).read_header() or {})
        if header and not header["fault"]:
            kept = [f for f in folder.path.glob("draw-*") if int(f.stem[5:]) <= header["step"]]
            assert len(kept) == len(header["losses"])
    return headers


def test_it_resumes_from_whatever_a_kill_leaves(tmp_path, monkeypatch):
    def keep_if_new():
        """Checks every moment, and keeps the first of two kinds."""
        headers = headers_of(bucket)
        is_midway = any(h.get("losses") and h["step"] < 60 for h in headers)
        kind = "dropping" if any(h.get("fault") for h in headers) else is_midway and "midway"
        if kind and not (tmp_path / kind).exists():
            shutil.copytree(bucket, tmp_path / kind)

    def write_and_wait(checkpoint, header, values):
        write(checkpoint, header, values)
        if header["losses"]:  # The uploads could otherwise skip all but the last checkpoint.
            deadline = time.monotonic() + 60
            while not (tmp_path / "midway").exists() and time.monotonic() < deadline:
                time.sleep(0.01)

    bucket, write = tmp_path / "bucket", Checkpoint.write
    with monkeypatch.context() as patch, checkpointing_always():
        patch.setattr(Checkpoint, "write", write_and_wait)
        patch.setattr(FolderSystem, "watch", staticmethod(keep_if_new))
        expected = run(f"folder://{bucket}")
    assert_same(expected, sample(chains=1))
    assert_same(bdl.Posterior.load(f"folder://{bucket}"), expected)
    for kind in ("midway", "dropping"):
        address = f"folder://{tmp_path / kind}"
        assert_same(run(address, seed=None), expected)
        assert_same(bdl.Posterior.load(address), expected)
    with pytest.raises(FileExistsError, match=f"epochs=20 became 21.*'{address}'"):
        run(address, epochs=21)


def test_a_run_ends_if_another_takes_its_bucket_or_an_upload_fails(tmp_path, monkeypatch):
    def take_over():
        (tmp_path / ".writer").write_text("another call")

    def fail():
        if Store(tmp_path).exists():
            raise OSError("The line is down.")

    address = f"folder://{tmp_path}"
    for watch, message in ((take_over, f"Another run has begun.*{address}"), (fail, "line is")):
        monkeypatch.setattr(FolderSystem, "watch", staticmethod(watch))
        with checkpointing_always(), pytest.raises(OSError, match=message):
            sample(directory=address)
        assert not list(tmp_path.glob("*/draw-*"))


def test_a_writer_that_outlives_its_chief_keeps_a_directory_locked(tmp_path):
    survivor = Store(tmp_path).lock(1)
    with pytest.raises(FileExistsError, match="Another run is writing"):
        sample(directory=tmp_path)
    survivor.release()
    Store(tmp_path).lock().release()
