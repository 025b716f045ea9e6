"""How many cores there are to use: by affinity, by a container's quota, and beside children."""

import math
import os
import sys
from contextlib import closing

import pytest

from rlkit.process import cores, local
from rlkit.process.child import Call
from rlkit.process.local import LocalLauncher, spare_cores
from rlkit.process.pool import Pool
from test.process.test_pool import program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups and affinity")

V1 = "5:memory:/other\n3:cpu,cpuacct:/docker/abc\n0::/\n"


def v1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b:c\n", {"a/cpu.max": "100000 50000\n", "a/b:c/cpu.max": "400000 100000\n"}, 2),
        ("0::/a\n", {"other/cpu.max": "100000 100000\n"}, math.inf),
        (V1, v1("cpu,cpuacct", -1) | v1("cpu,cpuacct/docker/abc", 300000), 3),
        (V1, v1("cpu,cpuacct", 50000), 0.5),
        (V1, v1("cpu,cpuacct", -1), math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_a_group_and_its_parents(tmp_path, groups, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(str(tmp_path)) == quota


@pytest.mark.parametrize(("quota", "usable"), [(math.inf, 6), (8, 6), (2.5, 2), (0.5, 1)])
def test_usable_cores_fit_both_affinity_and_quota(monkeypatch, quota, usable):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    assert cores.usable_cores() == LocalLauncher().cpus() == usable


def test_a_child_takes_a_core_only_while_it_works(monkeypatch):
    monkeypatch.setattr(local, "usable_cores", lambda: 3)
    with closing(Pool(LocalLauncher("fork"), grace=0.1)) as pool:
        children = [pool.start(program()) for _ in range(4)]
        assert spare_cores() == 3
        calls = [children[0].submit(Call("run", int))]
        assert spare_cores() == 2
        calls += [child.submit(Call("run", int)) for child in children[1:]]
        assert spare_cores() == 1
        pool.wait(calls)
        assert spare_cores() == 3
        children[0].submit(Call("run", int))
    assert spare_cores() == 3
