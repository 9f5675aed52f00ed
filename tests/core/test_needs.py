import pytest

from nbtasks import App, Task
from nbtasks.core import capacity, needs
from nbtasks.core.capacity import check_gpus, find_capacity, usable_memory
from nbtasks.core.cpus import usable_cores
from nbtasks.core.needs import DeclaredCapacity
from nbtasks.exceptions import ConfigurationError


def test_amounts_are_read_as_people_type_them_and_survive_the_store():
    read = needs.read_amounts({"memory": "8.1GB", "gpu": 1 / 3, "cpu": "4", "api.slots": 0.07})
    assert read == {"api.slots": 0.07, "cpu": 4, "gpu": 0.333, "memory": round(8.1 * 2**30)}
    assert needs.from_text(needs.to_text(read)) == read
    for is_capacity in True, False:
        assert needs.describe(read, is_capacity) == "api.slots=0.07, cpu=4, gpu=0.333, memory=8.1GB"


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("gpu", "a dict such as"),
        ({"GPU": 1}, "say 'gpu' in the place of 'GPU'"),
        ({"cores": 1}, "say 'cpu'"),
        ({"gpu": 1.5}, "a whole number of devices"),
        ({"memory": 8}, "such as '8GB'"),
        ({"db": -1}, "'db' is a number from 0.001"),
        ({"db": float("nan")}, "'db' is a number"),
        ({"db": None}, "'db' is a number"),
        ({"a,b=c": 1}, "begin with a letter"),
        ({1: 1}, "begin with a letter"),
    ],
)
def test_bad_needs_are_refused_on_a_task_on_its_class_and_at_a_send(given, said):
    app = App(set_as_current=False)
    base = type("Base", (Task,), {"needs": given})
    for use in lambda: app.task(abs, needs=given), lambda: app.task(abs, base=base):
        with pytest.raises(ConfigurationError, match=said):
            use()
    with pytest.raises(ConfigurationError, match=said):
        app.signature("abs").set(needs=given)


def test_a_capacity_comes_from_a_dict_or_from_the_environment(monkeypatch):
    for text in "gpu=2, memory=1GB", '{"gpu": 2, "memory": "1GB"}':
        monkeypatch.setenv("NBTASKS_WORKER_CAPACITY", text)
        assert App(set_as_current=False).conf.worker_capacity == {"gpu": 2, "memory": 1 << 30}
    for bad in "gpu", {"gpu": 0.5}:
        with pytest.raises(ConfigurationError, match="worker_capacity"):
            App(set_as_current=False, worker_capacity=bad)


def test_cores_memory_and_gpus_are_found_unless_they_are_declared(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: A (UUID: GPU-a)\n  MIG 1g.5gb Device 0\nGPU 1: B (UUID: GPU-b)'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(capacity, "_installed_gpus", capacity._installed_gpus.__wrapped__)
    found = find_capacity(DeclaredCapacity({}, None))
    assert found == ({"cpu": usable_cores(), "gpu": 2, "memory": usable_memory()}, ("0", "1"))
    declared = find_capacity(DeclaredCapacity({"cpu": 64, "gpu": 0, "db": 3}, None))
    assert declared == ({"cpu": 64, "db": 3, "memory": usable_memory()}, ())


@pytest.mark.parametrize(
    ("visible", "declared", "gpus"),
    [("3,5", {}, ("3", "5")), ("3,5", {"gpu": 1}, ("3",)), ("GPU-a,-1,2", {}, ("GPU-a",)), ("", {"gpu": 2}, ())],
)
def test_no_device_is_used_that_the_worker_was_told_to_leave_alone(visible, declared, gpus):
    assert find_capacity(DeclaredCapacity(declared, visible)).gpus == gpus
    with pytest.raises(ConfigurationError, match="CUDA_VISIBLE_DEVICES"):
        check_gpus(DeclaredCapacity({"gpu": 3}, visible))


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/a/b", "a/memory.max"), ("4:memory:/a/b", "memory/a/memory.limit_in_bytes")]
)
def test_a_containers_memory_limit_counts(tmp_path, membership, file):
    for name, text in ("proc/self/cgroup", membership), (f"sys/fs/cgroup/{file}", str(64 << 20)):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_memory(str(tmp_path)) == 64 << 20
