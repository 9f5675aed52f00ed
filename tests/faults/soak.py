"""The long run of the fault harness: `python -m tests.faults.soak`. It fails on the first broken promise.

The stores are soaked side by side, since each spends much of its time waiting for a lease or a server.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import psutil

from nbtasks.core.settings import SETTINGS
from tests.faults.ground import family
from tests.faults.harness import survive
from tests.support import Gate
from tests.support.workers import KINDS, Fleet

TARGETS = {"executor": 1, "machine": 15}  # seconds until the step of a dead one starts again
SHARES = {"sqlite": 9, "redis": 8, "rabbitmq": 3}  # of the faults and steps, so that they end about together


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


def soak(kind, share, options):
    faults, steps = math.ceil(options.faults * share), math.ceil(options.steps * share)
    began = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops what it has started
    with evidence() as folder:
        survival = survive(kind, folder, options.seed, faults=faults, steps=steps, lease=options.lease, megabytes=1024)
    return {"kind": kind, "seed": options.seed, "seconds": round(time.monotonic() - began), **survival._asdict()}


def show(parts):
    """A column for each store, with the sums of its parts."""
    columns = {kind: [part for part in parts if part["kind"] == kind] for kind in KINDS} | {"all": parts}
    print(f"{'':44}", *(f"{title:>10}" for title in columns))

    def row(title, combine, table, names):
        figures = [
            combine([0, *(it[table].get(name, 0) for it in some for name in names)]) for some in columns.values()
        ]
        print(f"{title:44}", *(f"{figure:>10,}" for figure in figures))

    row("faults", sum, "faults", {name for part in parts for name in part["faults"]})
    for table, prefix, combine in ("faults", "  ", sum), ("figures", "", sum), ("largest", "most ", max):
        for name in sorted({name for part in parts for name in part[table]}):
            row(prefix + name, combine, table, [name])
    faults, steps = sum(Counter(it["faults"]).total() for it in parts), sum(it["figures"]["steps"] for it in parts)
    seeds = ", ".join(map(str, sorted({part["seed"] for part in parts})))
    print(f"{faults:,} faults over {steps:,} steps, with nothing lost, wrong or stuck. Seeds: {seeds}.\n", flush=True)


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=1000, help="at least this many in all")
    parser.add_argument("--steps", type=int, default=100_000, help="at least this many in all")
    parser.add_argument("--lease", type=float, default=2)
    parser.add_argument("--only", choices=KINDS)
    parser.add_argument(
        "--totals", type=Path, help="add this part's figures to a file, and show those of all its parts"
    )
    parser.add_argument("--restarts", action="store_true", help="only time how soon a lost step starts again")
    return parser.parse_args()


def check_restarts(kinds):
    slow = []
    for kind in kinds:
        with evidence() as folder:
            times = restart_times(kind, folder)
        for dead, seconds in times.items():
            print(f"{kind}: a step started again {seconds:.2f} s after its {dead} died.", flush=True)
            if seconds > TARGETS[dead]:
                slow.append(f"{kind}, {dead}")
    if slow:
        raise SystemExit(f"A step took too long to start again: {'; '.join(slow)}.")


def main():
    options = read_options()
    for name in [name for name in os.environ if name.startswith("NBTASKS_")]:
        del os.environ[name]  # the user's own broker is not to be touched
    kinds = [options.only] if options.only else KINDS
    if options.restarts:
        check_restarts(kinds)
        return
    parts = []
    if options.totals and options.totals.exists():
        parts = [json.loads(line) for line in options.totals.read_text().splitlines()]
    if any(part["seed"] == options.seed and part["kind"] in kinds for part in parts):
        raise SystemExit(f"{options.totals} has seed {options.seed} already. Give each part a --seed of its own.")
    shares = sum(SHARES[kind] for kind in kinds)
    with ProcessPoolExecutor(len(kinds), multiprocessing.get_context("spawn")) as pool:
        soaks = [pool.submit(soak, kind, SHARES[kind] / shares, options) for kind in kinds]
        for each in as_completed(soaks):
            if each.exception():
                traceback.print_exception(each.exception())
            else:
                print("{kind} took {seconds} s.".format(**each.result()), flush=True)
    if any(each.exception() for each in soaks):
        raise SystemExit("The soak failed, and none of this part is counted.")
    parts += [each.result() for each in soaks]
    if options.totals:
        options.totals.write_text("".join(json.dumps(part) + "\n" for part in parts))
    show(parts)


if __name__ == "__main__":
    main()
