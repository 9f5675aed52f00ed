"""What a worker has for steps' needs: the cores, memory and GPUs that are found, and whatever is declared."""

import functools
import itertools
import shutil
import subprocess
from collections.abc import Mapping
from typing import Final, NamedTuple

from nbtasks.core import needs
from nbtasks.core.cpus import cgroup_folders, usable_cores
from nbtasks.core.needs import CPU, GPU, MEMORY, Amounts, DeclaredCapacity
from nbtasks.core.reprs import short_name
from nbtasks.exceptions import ConfigurationError, suggestion

LISTING_TIMEOUT: Final = 30.0  # seconds: a driver that is not loaded yet is slow to answer


class Capacity(NamedTuple):
    amounts: Amounts
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them


def find_capacity(declared: DeclaredCapacity) -> Capacity:
    """What is declared replaces what is found, but never reaches past CUDA_VISIBLE_DEVICES."""
    gpus = _gpus(declared)
    amounts = {CPU: usable_cores(), MEMORY: usable_memory(), **declared.amounts, GPU: len(gpus)}
    return Capacity({name: amounts[name] for name in sorted(amounts) if amounts[name]}, gpus)


def usable_memory(root: str = "/") -> int:
    """The machine's, within the limit of this process's container or service."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for folder, version in cgroup_folders("memory", root):
        try:
            limits.append(int((folder / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text()))
        except (OSError, ValueError):  # no such group or controller, or "max"
            continue
    return int(min(limits))


def _gpus(declared: DeclaredCapacity) -> tuple[str, ...]:
    count = declared.amounts.get(GPU)
    if declared.visible_gpus is None:
        return tuple(map(str, range(_installed_gpus() if count is None else int(count))))
    # As in CUDA, the list ends at the first entry that names no device, such as -1.
    entries = map(str.strip, declared.visible_gpus.split(","))
    devices = itertools.takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries)
    return tuple(dict.fromkeys(devices))[: None if count is None else int(count)]


@functools.cache
def _installed_gpus() -> int:
    """In another process, so that this one loads no driver."""
    program = shutil.which("nvidia-smi")
    if not program:
        return 0
    try:
        listing = subprocess.run(
            [program, "-L"], stdin=subprocess.DEVNULL, capture_output=True, timeout=LISTING_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith(b"GPU ") for line in listing.stdout.splitlines())


def check_gpus(declared: DeclaredCapacity) -> None:
    wanted = declared.amounts.get(GPU, 0)
    if wanted and wanted > len(_gpus(declared)):
        raise ConfigurationError(
            f"The capacity has gpu={wanted}, but {needs.VISIBLE_GPUS}={declared.visible_gpus!r} allows "
            f"{len(_gpus(declared))}. Declare fewer, or change that variable."
        )


def local_refusal(task: str, wanted: Mapping[str, float], declared: DeclaredCapacity) -> ConfigurationError:
    """The error for a step that local workers with this capacity can never run."""
    has = find_capacity(declared).amounts
    lacking = needs.lacking(wanted, has)
    present = needs.describe({name: has.get(name, 0) for name in lacking}, is_capacity=True)
    hint = "".join(suggestion(name, has) for name in lacking if name not in has)
    fix = f"declare more: app.conf.worker_capacity = {needs.as_typed({**declared.amounts, **lacking})}"
    fix += " or, in a shell, NBTASKS_WORKER_CAPACITY"
    if GPU in lacking and declared.visible_gpus is not None:
        fix += f", within {needs.VISIBLE_GPUS}, which is {declared.visible_gpus!r}"
    return ConfigurationError(
        f"{short_name(task)} needs {needs.describe(lacking)}, and the local workers have {present}, so it could never "
        f"start.{hint} Lower its needs=, or {fix}."
    )


def check_local(wanted: Mapping[str, str], declared: DeclaredCapacity) -> None:
    """`wanted` has needs as text, each with the name of a task that has them."""
    has = find_capacity(declared).amounts
    for text, task in wanted.items():
        if needs.lacking(needs.from_text(text), has):
            raise local_refusal(task, needs.from_text(text), declared)
