"""How many cores a process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Final

QUOTA_FILES_V2: Final = ("cpu.max",)
QUOTA_FILES_V1: Final = ("cpu.cfs_quota_us", "cpu.cfs_period_us")


def usable_cores() -> int:
    """Cores that this process may run on, within the CPU quota of its container or its service."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *cpu_quotas()])


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """In cores."""
    for folder, version in cgroup_folders("cpu", root):
        quota = _quota(folder, QUOTA_FILES_V2 if version == 2 else QUOTA_FILES_V1)
        if quota:
            yield quota


def cgroup_folders(controller: str, root: Path | str) -> Iterator[tuple[Path, int]]:
    """This process's cgroup and each one above it, whose limits all apply, with the version of their layout."""
    try:
        memberships = os.fsdecode(Path(root, "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers:
            mount, version = Path(root, "sys/fs/cgroup"), 2
        elif controller in controllers.split(","):
            mount, version = Path(root, "sys/fs/cgroup", controller), 1
        else:
            continue
        # A container may be told its group's path on the host, while it has that group at the top of the mount.
        group = Path(name.lstrip("/"))
        for level in group, *group.parents:
            yield mount / level, version


def _quota(folder: Path, files: tuple[str, ...]) -> int | None:
    try:
        text = " ".join((folder / name).read_text() for name in files)
        quota, period = map(int, text.split())
    except (OSError, ValueError):  # no such group or controller, or "max"
        return None
    return math.ceil(quota / period) if quota > 0 else None
