"""One contender on the four rows: `python -m benchmarks.race NAME [ROW ...]` prints its seconds as JSON."""

import importlib
import json
import statistics
import sys
import time

ROWS = {
    "group": (5000, list(range(1, 5001))),
    "chord": (2000, sum(range(1, 2001))),
    "chain": (200, 200),
    "one": (1, 2),
}
REPEATS = {"group": 3, "chord": 3, "chain": 5, "one": 1000}


def timed(call, expected):
    began = time.perf_counter()
    value = call()
    seconds = time.perf_counter() - began
    assert value == expected, f"wrong result: {value!r:.200}"
    return seconds


def median_time(call, expected, repeats=3):
    return statistics.median(timed(call, expected) for _ in range(repeats))


def main(name, *rows):
    sys.setrecursionlimit(20_000)  # Huey and Dramatiq nest a chain's messages
    contender = importlib.import_module(f"benchmarks.contenders.with_{name}")
    seconds = {}
    with contender.workers():
        contender.group(200)
        time.sleep(2)  # until both workers have surely started
        for row in rows or ROWS:
            if call := getattr(contender, row, None):
                size, expected = ROWS[row]
                contender.group(200)
                seconds[row] = median_time(lambda call=call, size=size: call(size), expected, REPEATS[row])
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
