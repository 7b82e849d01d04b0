"""The memory that this process may use, by which a job is refused before it starts."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
# Under cgroup v2 and v1, the root of the hierarchy and the file that holds a group's limit.
_CGROUP_LIMITS = {
    "": (Path("/sys/fs/cgroup"), "memory.max"),
    "memory": (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes"),
}


def total() -> int:
    """In bytes: the least of the machine's memory, a container's limit and the process's own."""
    return min([psutil.virtual_memory().total, *_cgroup_limits(), *_process_limits()])


def _cgroup_limits() -> Iterator[int]:
    """A limit can be on any group above the process's own, as Slurm's and systemd's are."""
    groups = dict(line.split(":", 2)[1:] for line in _read(_OWN_CGROUPS).splitlines())
    for controller, (root, name) in _CGROUP_LIMITS.items():
        own = PurePosixPath(groups.get(controller, "/").lstrip("/"))
        limits = (_read(root / group / name).strip() for group in (own, *own.parents))
        yield from (int(limit) for limit in limits if limit.isdigit())


def _process_limits() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave; a backend reserves much of it without using it."""
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield max(limit - taken, 0)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):  # Only Linux has these files, and it has only some.
        return path.read_text()
    return ""
