import os

import pytest

from nbtasks.core.plan import SUCCESS
from nbtasks.store.records import Claim, Outcome
from nbtasks.worker import scratch
from nbtasks.worker.journal import Batch, JournalReader, JournalWriter, Ticket


@pytest.fixture
def descriptors():
    opened = scratch.open_journal()
    yield opened
    for descriptor in opened:
        os.close(descriptor)


@pytest.fixture
def supervisor(descriptors):
    return JournalReader(descriptors[0])


@pytest.fixture
def executor(descriptors):
    """It has begun a batch of steps 0, 1 and 2."""
    writer = JournalWriter(descriptors[1])
    writer.begin(claims(0, 1, 2))
    return writer


def claims(*numbers):
    return [Claim("run", "{}", number, 1, 0, "task", "", b"", "queue", 0, -1, 0, 0, 0, None) for number in numbers]


def ticket(number):
    return Ticket("run", number, 1)


def outcome(number, value=b"value"):
    return Outcome(*ticket(number), SUCCESS, value)


def test_an_executor_that_has_claimed_nothing_has_no_batch(supervisor):
    assert supervisor.read() == supervisor.seize() == Batch([])


def test_an_executor_starts_no_step_that_was_seized_and_its_next_batch_is_free(supervisor, executor):
    assert executor.record(outcome(0), last=False)
    assert supervisor.seize() == Batch([outcome(0)], ticket(1), [ticket(2)])
    assert not executor.record(outcome(1), last=False)
    assert supervisor.read() == Batch([outcome(0), outcome(1)], None, [ticket(2)])
    executor.begin(claims(3, 4, 5))
    assert supervisor.read() == Batch([], ticket(3), [ticket(4), ticket(5)])
    assert executor.record(outcome(3), last=False)


def test_an_outcome_that_does_not_fit_ends_the_batch_and_its_step_is_no_longer_running(
    supervisor, executor, descriptors
):
    assert not executor.record(outcome(0, bytes(scratch.JOURNAL_SIZE)), last=False)
    assert supervisor.read() == Batch([], None, [ticket(1), ticket(2)], unrecorded=ticket(0))
    assert os.fstat(descriptors[0]).st_size == scratch.JOURNAL_SIZE


def test_a_record_that_is_half_written_is_not_read(supervisor, executor, descriptors):
    executor.record(outcome(0), last=False)
    os.pwrite(descriptors[1], bytes(5), os.pread(descriptors[1], 1000, 0).index(b"value"))
    assert supervisor.read() == Batch([], ticket(0), [ticket(1), ticket(2)])
