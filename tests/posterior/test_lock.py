"""One writer at a time, on any kind of disk."""

import errno
import fcntl
import os
import signal

import pytest

from tests import problems
from tfp_bdl import Posterior
from tfp_bdl._store.files import Lock

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported", "ignore:.*fork")


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK], ids=["flock", "Lustre", "NFS"])
def path(request, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    if request.param:
        monkeypatch.setattr("fcntl.flock", refuse)
    return tmp_path / ".lock"


def assert_is_held(path):
    with pytest.raises(FileExistsError, match="Another run is writing"):
        Lock(path)


def test_a_second_writer_is_refused_until_the_first_lets_go(path):
    first = Lock(path)
    assert_is_held(path)
    first.release()
    Lock(path).release()


def test_the_lock_of_a_killed_process_is_free(path):
    if not (child := os.fork()):
        _held = Lock(path)
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    second = Lock(path)
    assert_is_held(path)
    second.release()


def test_a_forked_child_neither_keeps_the_lock_nor_frees_it(path):
    lock, (from_child, to_parent), (from_parent, to_child) = Lock(path), os.pipe(), os.pipe()
    if not (child := os.fork()):
        lock.release()
        os.write(to_parent, b".")
        os._exit(len(os.read(from_parent, 1)))
    try:
        os.read(from_child, 1)
        assert_is_held(path)
        lock.release()
        Lock(path).release()
    finally:
        os.write(to_child, b".")
        os.waitpid(child, 0)


def test_a_plain_flock_keeps_a_writer_out(tmp_path):
    with (tmp_path / ".lock").open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert_is_held(tmp_path / ".lock")


def test_a_file_address_is_a_local_directory_with_its_lock(tmp_path):
    folder, posterior = tmp_path / "a run", Posterior.from_model(problems.dense(), num_draws=1)
    posterior.save(folder.as_uri())
    lock = Lock(folder / ".lock")
    with pytest.raises(FileExistsError, match="Another run is writing"):
        posterior.save(folder.as_uri(), overwrite=True)
    assert Posterior.load(folder.as_uri()).chains == posterior.chains
    lock.release()
