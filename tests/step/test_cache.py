import threading

import numpy as np
import pytest

from nbtasks import resource
from nbtasks.core.plan import CACHED
from tests.support import ended


@pytest.fixture
def hit(app, request):
    """Runs source as a cell would, sends its function `f` as a cached task, and says whether that was a hit."""

    def hit(source, *args, **kwargs):
        exec(source, names := {"__name__": "__main__"})
        run = app.task(names["f"], cache=True, name=request.node.name).delay(*args, **kwargs)
        hit.value = run.get(60)
        return bool(run._reference.record.flags & CACHED)

    return hit


CELL = """
import numpy as np
FACTOR, WORDS = 2, {"a", "b", "c"}
class Scaler:
    def scale(self, x):
        return x * FACTOR
def helper(x):
    return Scaler().scale(x) + 0
def f(x, y=0):
    return helper(x) + y + len(WORDS) + np.zeros(100_000)
"""


def test_the_same_call_is_a_hit_whatever_its_comments_and_spelling(hit):
    assert not hit(CELL, 1)
    assert hit("\n\n# A comment\n" + CELL.replace("+ 0", "+ 0  # another") + "UNRELATED = 5", x=1, y=0)
    assert hit.value[0] == 5
    assert not hit(CELL, 1.0)
    assert not hit(CELL, True)


@pytest.mark.parametrize(("old", "new"), [("= 2,", "= 3,"), ("+ 0", "+ 1"), ("x * F", "x + F"), ('"c"', '"d"')])
def test_a_changed_global_helper_or_method_is_a_miss(hit, old, new):
    assert not hit(CELL, 1)
    assert not hit(CELL.replace(old, new), 1)


def test_arrays_are_compared_by_content(hit):
    source = "def f(a): return a.sum()"
    assert [hit(source, array) for array in (np.ones(9), np.ones(9), np.ones((3, 3)), np.ones(9, int))] == [
        *(False, True, False, False)
    ]


def test_a_changed_file_that_an_argument_names_is_a_miss(hit, tmp_path):
    (folder := tmp_path / "data").mkdir()
    (file := folder / "a.txt").write_text("one")
    source = "def f(paths): return str(paths)"
    calls = [file], {"in": str(file)}, folder
    assert [hit(source, call) for call in calls * 2] == [False] * 3 + [True] * 3
    file.write_text("two")
    assert not any(hit(source, call) for call in calls)


def test_a_file_that_a_global_names_counts_unless_the_task_only_writes_it(hit, tmp_path):
    (data := tmp_path / "data").write_text("one")
    source = f"""
DATA, LOG = {str(data)!r}, {str(tmp_path / "log")!r}
def f(x):
    with open(LOG, "a") as log, open(DATA) as data:
        return log.write(data.read())
"""
    assert [hit(source, x) for x in (1, 2, 1, 2)] == [False, False, True, True]
    data.write_text("three")
    assert (hit(source, 1), hit.value) == (False, 5)


def test_a_changed_module_or_library_version_is_a_miss(make_app, tmp_path, monkeypatch):
    library = tmp_path / "site-packages"
    (info := library / "lib-1.dist-info").mkdir(parents=True)
    (library / "some_lib.py").write_text("")
    (info / "top_level.txt").write_text("some_lib")
    monkeypatch.syspath_prepend(library)
    monkeypatch.syspath_prepend(tmp_path)

    def f():
        import beside
        import some_lib  # noqa: F401

        return beside.value()

    def after_a_restart(version, value):
        (info / "METADATA").write_text(f"Name: lib\nVersion: {version}\n")
        (tmp_path / "beside.py").write_text(f"def value(): return {value}")
        with make_app(worker_concurrency=1) as app:
            run = app.task(f, cache=True).delay()
            return run.get(60), bool(run._reference.record.flags & CACHED)

    results = [after_a_restart(*world) for world in [(1, 1), (1, 1), (2, 1), (2, 22)]]
    assert results == [(1, False), (1, True), (1, False), (22, False)]


def test_cache_clear_forgets_and_doubt_runs_again(app, log):
    @app.task(cache=True)
    def counted(value):
        log.add("ran")

    for _ in range(2):
        counted.delay(1).get(60)
    counted.cache_clear()
    counted.delay(1).get(60)
    assert len(log.lines()) == 2

    class Opaque:
        def __setstate__(self, state):
            self.lock = threading.Lock()

        def __getstate__(self):
            return vars(self) or True

    for _ in range(2):
        counted.delay(Opaque()).get(60)
    assert len(log.lines()) == 4


@pytest.mark.parametrize(
    "source",
    [
        "def helper(): pass\nhelper.k = {}\ndef f(): return helper.k",
        "class Row:\n    x: 'int{}'\ndef f(): return Row.__annotations__",
        "import pandas as pd\nframe = pd.DataFrame()\nframe.attrs['k'] = {}\ndef f(): return frame.attrs",
        "import enum\nclass E(enum.Enum):\n    A = 1\nE.A.k = {}\ndef f(): return E.A.k",
        "from functools import singledispatch as d\n@d\ndef g(x): pass\ng.register(int, lambda x: {})\ndef f(): g(1)",
    ],
)
def test_data_in_odd_places_counts(hit, source):
    assert [hit(source.format(version)) for version in (1, 1, 2)] == [False, True, False]


def test_an_environment_variable_that_the_code_names_counts(hit, monkeypatch):
    hits = []
    for stage in ("dev", "dev", "prod"):
        monkeypatch.setenv("STAGE", stage)
        hits.append(hit("import os\ndef f(): return os.environ['STAGE']"))
    assert (hits, hit.value) == ([False, True, False], "prod")


def test_files_whose_paths_the_task_puts_together_count(hit, tmp_path):
    (tmp_path / "a.txt").write_text("one")
    source = f"import pathlib\nDATA = pathlib.Path({str(tmp_path)!r})\n"
    source += "def f(): return sorted(path.read_text() for path in DATA.glob('*.txt'))"
    assert [hit(source), hit(source)] == [False, True]
    (tmp_path / "a.txt").write_text("three")
    assert (hit(source), hit.value) == (False, ["three"])
    (tmp_path / "b.txt").write_text("two")
    assert (hit(source), hit.value) == (False, ["three", "two"])


def test_a_step_whose_output_file_is_gone_or_changed_runs_again(hit, tmp_path):
    source, output = "def f(path): path.write_text('made')", tmp_path / "output"
    assert [hit(source, output), hit(source, output)] == [False, True]
    for spoil in (output.unlink, lambda: output.write_text("spoilt")):
        spoil()
        assert (hit(source, output), output.read_text()) == (False, "made")


@pytest.mark.parametrize(
    "read", [lambda folder: int((folder / "n").read_text()), lambda folder: int(np.loadtxt(folder / "n"))]
)
def test_a_file_that_a_resource_read_counts_for_every_step_that_uses_it(app, tmp_path, read):
    data = resource(lambda: read(tmp_path))
    scaled = app.task(lambda k: data() * k, cache=True, name=str(tmp_path))
    (tmp_path / "n").write_text("1")
    assert set(~app.task(lambda _: data()).each(range(20))) == {1}
    assert ~scaled.each([1, 2]) == [1, 2]
    (tmp_path / "n").write_text("100")
    assert ~scaled.each([1, 2, 3]) == [100, 200, 300]
    assert all(member._reference.record.flags & CACHED for member in ended(scaled.each([1, 2, 3]).delay()))
