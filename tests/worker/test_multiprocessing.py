"""A cell's task that starts processes."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import dataclasses, json, multiprocessing, sys, threading
from concurrent.futures import ProcessPoolExecutor
from nbtasks import App

sys.path.insert(0, "helpers")
import helper

app = App(worker_concurrency=1)
context = multiprocessing.get_context(sys.argv[1])
offset, lock = 0, None

@dataclasses.dataclass
class Point:
    x: int

@dataclasses.dataclass
class OnlyInArguments:
    x: int

def square(x):
    return x * x

def set_offset(value):
    global offset
    offset = value

def shifted(x):
    return x + offset

def moved(point):
    return type(point)(point.x + 1)

def make_point(x):
    return Point(helper.double(x))

def put_square(queue, x):
    queue.put(square(x))

def guarded(x):
    return square(x) if x else lock

def squares(numbers):
    with context.Pool(1) as pool:
        return pool.map(square, numbers)

@app.task
def pool():
    return squares([1, 2, 3])

@app.task
def pool_executor():
    with ProcessPoolExecutor(1, context) as pool:
        return list(pool.map(square, [1, 2, 3]))

@app.task
def process():
    queue = context.Queue()
    child = context.Process(target=put_square, args=(queue, 4))
    child.start()
    child.join()
    return queue.get(timeout=5)

@app.task
def initializer():
    with context.Pool(1, set_offset, (100,)) as pool:
        return pool.map(shifted, [1, 2])

@app.task
def classes(argument):
    with context.Pool(1) as pool:
        return pool.map(moved, [Point(1), argument]) + [pool.apply(make_point, (4,))]

@app.task
def unpicklable_global():
    global lock
    lock = threading.Lock()
    with context.Pool(1) as pool:
        return pool.map(guarded, [2, 3])

@app.task
def nested():
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(squares, [5]).result()

tasks = pool, pool_executor, process, initializer, unpicklable_global, nested
found = {task.__name__: task.delay().get(60) for task in tasks}
found["classes"] = classes.delay(OnlyInArguments(5)).get(60) == [Point(2), OnlyInArguments(6), Point(8)]
offset = 7
found["changed global"] = app.task(lambda: context.Pool(1).apply(shifted, (1,))).delay().get(60)
print(json.dumps(found))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_child_processes_have_the_cells_functions_classes_and_globals(tmp_path, method):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/helper.py").write_text("def double(x): return 2 * x")
    # After a timeout, the end of the script would wait for the step that hangs.
    command = [sys.executable, "-c", f"try: exec({SCRIPT!r})\nfinally: app.close()", method]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "pool": [1, 4, 9],
        "pool_executor": [1, 4, 9],
        "process": 16,
        "initializer": [101, 102],
        "unpicklable_global": [4, 9],
        "nested": [25],
        "classes": True,
        "changed global": 8,
    }
