"""Programs that end, fork or have children while they have runs."""

import pytest

from tests.support import run_script

START = """
import multiprocessing, os, sys, threading
from nbtasks import App, chord
from tests.support.tasks import add, fail, mark, slow, xsum

app = App(worker_concurrency=1)
"""


def test_a_script_that_never_looks_at_a_failure_is_told_of_it(tmp_path):
    done = run_script(tmp_path, START + "(add.s(1, 2) | fail.s('unseen')).delay()")
    assert done.returncode == 0
    assert "fail(…, 'unseen') failed" in done.stderr
    assert "ValueError: failed with (3, 'unseen')" in done.stderr
    assert 'tasks.py", line' in done.stderr


def test_a_failure_that_was_seen_or_allowed_is_not_told_again(tmp_path):
    code = """
fail.delay().get(propagate=False)
chord([fail.s()], app.task(len).s(), allow_failures=True).delay()
slow.delay(1, 60).revoke(terminate=True)
"""
    assert run_script(tmp_path, START + code).stderr == ""
    assert run_script(tmp_path, START + "add.delay(1, 2)").stderr == ""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_what_a_multiprocessing_child_sends_runs(tmp_path, log, method):
    code = f"""
def send(label):
    (slow.s(label, 0.2) | mark.s({log.path!r})).delay()

if __name__ == "__main__":
    add.delay(1, 2).get()
    context = multiprocessing.get_context({method!r})
    child = context.Process(target=send, args=["process"])
    child.start()
    child.join()
    with context.Pool(1) as pool:
        pool.map(send, ["pool"])
    sys.exit(child.exitcode)
"""
    done = run_script(tmp_path, START + code)
    assert (done.returncode, log.lines()) == (0, ["process", "pool"]), done.stderr


def test_a_child_forked_while_other_threads_send_can_send(tmp_path):
    code = """
import faulthandler
stop = threading.Event()

def keep_sending():
    while not stop.is_set():
        add.delay(1, 1).get()

threads = [threading.Thread(target=keep_sending, daemon=True) for _ in range(3)]
for thread in threads:
    thread.start()  # the first forks meet their first sends, with the imports that those make
for number in range(150):
    if not (pid := os.fork()):
        faulthandler.dump_traceback_later(60, exit=True)
        app.runs(1)
        is_right = number % 30 != 0 or add.delay(number, 1).get() == number + 1
        app.close()
        os._exit(not is_right)
    assert os.waitpid(pid, 0)[1] == 0
stop.set()
for thread in threads:
    thread.join()
"""
    done = run_script(tmp_path, START + code)
    assert done.returncode == 0, done.stderr
