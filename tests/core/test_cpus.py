import pytest

from nbtasks.core.cpus import cpu_quotas
from nbtasks.worker.supervising.child import thread_caps


def v1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/hub.slice/a:b.service", {"hub.slice/a:b.service/cpu.max": "300000 100000"}, 3),
        ("0::/hub/user", {"hub/cpu.max": "100000 100000", "hub/user/cpu.max": "400000 100000"}, 1),
        ("0::/hub/user", {"hub/other/cpu.max": "100000 100000"}, None),
        ("3:cpuset:/x\n2:cpu,cpuacct:/hub/user\n0::/", v1("hub", 200000) | v1("hub/user", -1) | v1("x", 100), 2),
        ("2:cpu,cpuacct:/docker/seen-from-the-host", v1(".", 50000), 1),
    ],
)
def test_the_least_quota_of_a_cgroup_and_those_above_it_applies(tmp_path, membership, files, cores):
    tree = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert min(cpu_quotas(tmp_path), default=None) == cores


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert list(cpu_quotas(tmp_path)) == []


def test_the_outer_level_of_a_users_openmp_setting_caps_the_other_libraries():
    caps = thread_caps(1, {"OMP_NUM_THREADS": "4,2", "RAYON_NUM_THREADS": "9"})
    assert (caps["POLARS_MAX_THREADS"], caps["NUMBA_NUM_THREADS"]) == ("4", "4")
    assert caps.keys().isdisjoint({"OMP_NUM_THREADS", "RAYON_NUM_THREADS"})
