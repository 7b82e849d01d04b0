"""Jobs are refused by the memory that the process may use, which can be less than the machine's."""

import resource

import psutil
import pytest

from tfp_bdl._base import checks


@pytest.mark.parametrize(
    ("own_groups", "controller", "limits"),
    [
        ("0::/\n", "", {".": 2**28}),
        ("0::/jobs/7/step\n", "", {"jobs/7/step": "max", "jobs/7": 2**28, "jobs": 2**29}),
        ("5:cpu:/\n4:memory:/docker/unmounted\n", "memory", {".": 2**28}),
    ],
    ids=["container", "scheduler", "version-1"],
)
def test_the_least_limit_of_any_enclosing_cgroup_counts(
    own_groups, controller, limits, tmp_path, monkeypatch
):
    (tmp_path / "own").write_text(own_groups)
    name = checks._CGROUP_LIMITS[controller][1]
    for group, limit in limits.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        (tmp_path / group / name).write_text(f"{limit}\n")
    monkeypatch.setattr(checks, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setitem(checks._CGROUP_LIMITS, controller, (tmp_path, name))
    assert checks.total_memory() == 2**28


def test_what_a_limit_on_the_address_space_leaves_counts():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, before[1]))
    try:
        left = checks.total_memory()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert left == pytest.approx(2**30, rel=0.2)
