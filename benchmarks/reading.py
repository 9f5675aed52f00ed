"""How the time to read a run grows with its size: `python -m benchmarks.reading NAME` prints one measure as JSON.

Each gives the seconds for one member, in a group of 250 and in one of 1,000.
"""

import json
import sys

from benchmarks.measures import ON_EXIT, started
from benchmarks.race import median_time

SIZES = 250, 1000


def replaced_outputs():
    """`.output` of each member, where all have replaced themselves."""
    say = started().task(lambda number: print(number))

    @started().task(bind=True)
    def hand_over(self, number):
        return self.replace(say.s(number))

    def seconds(size):
        run = hand_over.each(range(size)).delay()
        run.get()
        return median_time(lambda: [member.output for member in run], [f"{number}\n" for number in range(size)]) / size

    return [seconds(size) for size in SIZES]


def grown_iteration():
    """`iterate()`, where each member has added another."""
    one = started().task(lambda: 1)

    @started().task(bind=True)
    def add_one(self, number):
        self.add_to_chord(one.s())
        return 1

    def seconds(size):
        run = add_one.each(range(size)).delay()
        run.get()
        return median_time(lambda: sum(run.iterate()), 2 * size) / size

    return [seconds(size) for size in SIZES]


if __name__ == "__main__":
    with ON_EXIT:
        print(json.dumps(globals()[sys.argv[1]]()), flush=True)
