"""The most memory that an executor's process held during a step. Only Linux keeps a mark that can be reset."""

import contextlib
from typing import Final

from nbtasks.store.records import PEAK_MEMORY, Outcome

SHORTEST_MEASURED: Final = 0.01  # seconds; measuring takes about a two-hundredth of that
RESET_PEAK: Final = b"5"  # see proc_pid_clear_refs(5)


def reset() -> bool:
    """Lower the mark to what the process holds now, and say whether it could."""
    try:
        with open("/proc/self/clear_refs", "wb", buffering=0) as file:
            file.write(RESET_PEAK)
    except OSError:
        return False
    return True


def note(outcome: Outcome) -> None:
    """Add the peak to a step that has just ended, and start afresh for the next."""
    with contextlib.suppress(OSError):
        with open("/proc/self/status", "rb", buffering=0) as file:
            _, _, rest = file.read().partition(b"VmHWM:")
        if rest and reset():  # a mark that stays would be some earlier step's
            kilobytes = int(rest.split(maxsplit=1)[0])
            outcome.notes = [*outcome.notes, (PEAK_MEMORY, b"%d" % (kilobytes << 10))]
