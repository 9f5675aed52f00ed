"""The long run of the fault harness: `python -m tests.faults.soak`. It fails on the first broken promise."""

import argparse
import contextlib
import math
import os
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from nbtasks.core.settings import SETTINGS
from tests.faults.ground import family
from tests.faults.harness import survive
from tests.support import Gate
from tests.support.workers import KINDS, Fleet

TARGETS = {"executor": 1, "machine": 15}  # seconds until the step of a dead one starts again


def restart_times(kind, folder):
    """At default settings, with two workers that have been up for a lease."""
    with Fleet(kind, folder) as fleet:
        workers = [psutil.Process(fleet.worker().pid) for _ in range(2)]
        time.sleep(SETTINGS["worker_lease"].default)
        gate, times = Gate(folder / "gate"), {}
        run = fleet.app().send_task("gated", [1, gate.path])
        for count, dead in enumerate(TARGETS, 1):
            executor = psutil.Process(gate.arrived(count)[-1])
            [machine] = [family(worker) for worker in workers if executor in family(worker)]
            began = time.monotonic()
            for process in machine if dead == "machine" else [executor]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            gate.arrived(count + 1)
            times[dead] = time.monotonic() - began
        gate.open()
        assert run.get(60) == 1
    return times


@contextlib.contextmanager
def evidence():
    """A folder that is kept if something fails."""
    folder = Path(tempfile.mkdtemp(prefix="nbtasks-soak-")).resolve()
    try:
        yield folder
    except BaseException as error:
        error.add_note(f"The logs and traces are in {folder}.")
        raise
    shutil.rmtree(folder)


def show(title, *tables):
    print(title, *(f"{count:>10,}  {what}" for table in tables for what, count in sorted(table.items())), sep="\n")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=1000, help="at least this many in all")
    parser.add_argument("--steps", type=int, default=100_000, help="at least this many in all")
    parser.add_argument("--minutes", type=float, default=24, help="it fails if they have not been reached by then")
    parser.add_argument("--lease", type=float, default=2)
    parser.add_argument("--only", choices=KINDS)
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("NBTASKS_")]:
        del os.environ[name]  # the user's own broker is not to be touched
    kinds, began = [options.only] if options.only else KINDS, time.monotonic()
    faults, steps = math.ceil(options.faults / len(kinds)), math.ceil(options.steps / len(kinds))
    all_faults, all_figures, slow = Counter(), Counter(), []
    for kind in kinds:
        limits = {"faults": faults, "steps": steps, "seconds": options.minutes * 60 / len(kinds), "megabytes": 512}
        with evidence() as folder:
            injected, figures = survive(kind, folder, options.seed, lease=options.lease, pause=0.25, **limits)
        with evidence() as folder:
            times = restart_times(kind, folder)
        said = ", ".join(f"{seconds:.2f} s after its {dead} died" for dead, seconds in times.items())
        show(f"{kind}: {injected.total():,} faults. A step started again {said}.", injected, figures)
        all_faults.update(injected)
        all_figures.update(figures)
        slow += [f"{kind}, {dead}" for dead, seconds in times.items() if seconds > TARGETS[dead]]
    took = time.monotonic() - began
    show(
        f"In all: {all_faults.total():,} faults in {took:.0f} s, nothing lost, wrong or stuck.", all_faults, all_figures
    )
    if slow:
        raise SystemExit(f"A step took too long to start again: {'; '.join(slow)}.")


if __name__ == "__main__":
    main()
