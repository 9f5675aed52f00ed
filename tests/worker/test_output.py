import ctypes
import os
import subprocess
import sys

from nbtasks import get_task_logger, progress
from tests.support import ended, eventually


def test_a_steps_output_has_what_it_and_its_children_print_or_log(app):
    logger = get_task_logger(__name__)

    @app.task
    def noisy():
        print("plain é")
        print("error", file=sys.stderr)
        logger.info("logged")
        os.write(1, b"raw \xff\n")
        ctypes.CDLL(None).puts(b"from C")
        subprocess.run(["echo", "child"], check=True)
        print("unfinished", end="")

    assert ended(noisy.delay()).output == "plain é\nerror\nINFO logged\nraw �\nfrom C\nchild\nunfinished"


def test_each_step_of_a_batch_keeps_its_own_output(app):
    run = ended(app.task(print).each(range(300)).delay())
    assert [member.output for member in run] == [f"{number}\n" for number in range(300)]
    assert run.output == "".join(f"{number}\n" for number in range(300))


def test_output_and_progress_are_seen_while_the_step_runs(app, gate):
    @app.task
    def slowly():
        for number in progress(range(3)):
            print(number)
            if number == 1:
                gate.wait()

    run = slowly.delay()
    eventually(lambda: (run.output, run.state, run.info) == ("0\n1\n", "PROGRESS", {"current": 1, "total": 3}))


def test_update_state_gives_the_step_a_state_of_its_own(app, gate):
    @app.task(bind=True)
    def loading(self):
        self.update_state(state="LOADING", meta={"current": 1, "total": 2, "file": "a.csv"})
        gate.wait()

    run = loading.delay()
    eventually(lambda: run.state == "LOADING")
    assert run.info == {"current": 1, "total": 2, "file": "a.csv"}
    gate.open()
    assert (ended(run).state, run.info) == ("SUCCESS", None)


def test_long_output_keeps_its_beginning_and_its_end(app):
    app.conf.max_output_size = 2000
    output = ended(app.task(lambda: print("a" * 1000 + "b" * 20_000_000 + "c" * 999)).delay()).output
    assert output == "a" * 1000 + "\n[… 20,000,000 bytes of output left out …]\n" + "c" * 999 + "\n"
