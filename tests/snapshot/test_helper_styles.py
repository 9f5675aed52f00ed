"""Helper modules as people write them."""

import pytest

from tests.snapshot.conftest import START

CALL = "import LIB\n@task\ndef f():\n    return LIB.f()"

STYLES = {
    "records": (
        """
        import abc, dataclasses, enum, logging, typing
        log = logging.getLogger(__name__)
        class Kind(enum.Flag):
            A = 1
            B = 2
        class Pair(typing.NamedTuple):
            a: int = 1
        class Base(abc.ABC):
            size = 1
        @dataclasses.dataclass(frozen=True)
        class Frozen:
            a: int = 1
        @dataclasses.dataclass(slots=True)
        class Slotted:
            a: int = 1
        KIND, PAIR, FROZEN, SLOTTED = Kind.A, Pair(), Frozen(), Slotted()
        def f():
            return KIND, PAIR, FROZEN, SLOTTED, Base.size
        """,
        "LIB.KIND |= LIB.Kind.B\nLIB.PAIR, LIB.FROZEN, LIB.SLOTTED.a = LIB.Pair(2), LIB.Frozen(2), 2\n"
        "LIB.Base.size = 2",
    ),
    "an array drawn at import": ("import numpy as np\nW = np.random.rand(3)\ndef f():\n    return W.tolist()", ""),
    "an array that is a default": (
        "import numpy as np\nW = np.ones(3)\ndef f(w=W):\n    return w.tolist()",
        "LIB.W[0] = 2",
    ),
    "a flag beside a connection": (
        """
        import sqlite3
        _is_open, _database = False, None
        def f():
            global _is_open, _database
            if not _is_open:
                _database, _is_open = sqlite3.connect(":memory:"), True
            return _database.execute("select 1").fetchone()
        """,
        "LIB.f()",
    ),
    "a flag beside an object's connection": (
        """
        import sqlite3
        class Client:
            def __init__(self):
                self.is_open, self.database, self.limit = False, None, 1
            def query(self):
                if not self.is_open:
                    self.database, self.is_open = sqlite3.connect(":memory:"), True
                return self.database.execute("select ?", (self.limit,)).fetchone()
        client = Client()
        def f():
            return client.query()
        """,
        "LIB.f()\nLIB.client.limit = 2",
    ),
    "a function's attribute": (
        "def f():\n    return f.rate, vars(f).keys() - {'rate'}\nf.rate = f.old = 1",
        "LIB.f.rate, LIB.f.new = 2, 2\ndel LIB.f.old",
    ),
    "a closure with a setter": (
        """
        def make():
            rate, names = 1, []
            def configure(new, name):
                nonlocal rate, unit
                rate, unit = new, "kg"
                names.append(name)
            def f():
                return rate, names, unit
            return configure, f
            unit = None
        configure, f = make()
        """,
        "LIB.configure(2, 'a')",
    ),
    "a flag beside a closure's connection": (
        """
        import sqlite3
        def make():
            is_open, database = False, None
            def f():
                nonlocal is_open, database
                if not is_open:
                    database, is_open = sqlite3.connect(":memory:"), True
                return database.execute("select 1").fetchone()
            return f
        f = make()
        """,
        "LIB.f()",
    ),
    "a lazy attribute": (
        "import threading\ndef __getattr__(name):\n    if name != 'lock':\n        raise AttributeError(name)\n"
        "    return globals().setdefault(name, threading.Lock())\n"
        "def f():\n    import LIB\n    return LIB.lock.locked()",
        "LIB.f()",
    ),
    "declarative models": (
        """
        import sqlalchemy as sa
        from sqlalchemy import orm
        class Base(orm.DeclarativeBase):
            pass
        class User(Base):
            __tablename__ = "users"
            id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        engine = sa.create_engine("sqlite://")
        Session = orm.sessionmaker(engine)
        def f():
            Base.metadata.create_all(engine)
            with Session() as session:
                session.add(User(id=1))
                return session.query(User).count()
        """,
        "LIB.f()",
    ),
    "an app of its own": (
        "from nbtasks import App\napp = App('x')\n@app.task\ndef g():\n    return 1\ndef f():\n    return g()",
        "LIB.g.delay().get()",
    ),
    "a table that is reordered": (
        "D = {'a': len, 'b': abs}\ndef f():\n    return list(D)",
        "LIB.D['a'] = LIB.D.pop('a')",
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_a_step_gives_what_the_notebook_does(notebook, style):
    source, cell = STYLES[style]
    notebook.write(source)
    notebook.run(f"{CALL}\n{cell}")
    notebook.both("f()")


MEMOIZE = """
import functools
def memoize(function):
    memo = {}
    @functools.wraps(function)
    def wrapper(x):
        if x not in memo:
            memo[x] = function(x)
        return memo[x]
    wrapper.clear = memo.clear
    return wrapper
"""


def test_a_decorators_memo_is_the_notebooks(notebook):
    notebook.write(MEMOIZE, "LIB_tools.py")
    notebook.write(
        "from LIB_tools import memoize\nRATE = 1\n@memoize\ndef g(x):\n    return x * RATE\ndef f():\n    return g(3)"
    )
    notebook.run(CALL + "\nLIB.f()\nLIB.RATE = 2")
    assert notebook.both("f()") == "3"
    notebook.run("LIB.g.clear()")
    assert notebook.both("f()") == "6"


def test_a_closure_is_followed_from_send_to_send(notebook):
    notebook.write(STYLES["a closure with a setter"][0])
    notebook.run(CALL + "\nruns = []\nfor rate in 2, 3, 1:\n    LIB.configure(rate, 'a')\n    runs.append(f.delay())")
    assert notebook.value("[run.get(60)[0] for run in runs]") == "[2, 3, 1]"


def test_what_an_import_adds_to_another_module_is_added_once(notebook):
    notebook.write("NAMES = []\nCOUNT = 0", "LIB_registry.py")
    notebook.write("""
        import LIB_registry as registry
        registry.NAMES.append("a")
        registry.COUNT += 1
        def f():
            return registry.NAMES, registry.COUNT
    """)
    notebook.run(CALL)
    assert notebook.both("f()") == "(['a'], 1)"
    notebook.run("importlib.reload(LIB)")
    assert notebook.both("f()") == "(['a', 'a'], 2)"


def test_what_a_module_took_from_another_at_its_import_stays_as_it_was(notebook):
    notebook.write("SIZE = 1", "LIB_config.py")
    notebook.write("""
        import numpy as np, LIB_config as config
        GRID = np.arange(config.SIZE)
        def f(size=config.SIZE, *, also=config.SIZE):
            return size, also, GRID.tolist(), config.SIZE
    """)
    notebook.run(f"import LIB_config\nLIB_config.SIZE = 2\n{CALL}\nLIB_config.SIZE = 3")
    assert notebook.both("f()") == "(2, 2, [0, 1], 3)"


@pytest.mark.parametrize(
    "use",
    [
        "def f():\n    if MODEL is None:\n        load()\n    return MODEL",
        "def f():\n    global READY\n    if not READY:\n        load()\n        READY = True\n    return MODEL",
        "import functools\nload = functools.cache(load)\ndef f():\n    load()\n    return MODEL",
    ],
)
def test_a_model_that_is_loaded_on_first_use_is_loaded_once_an_executor(notebook, use):
    notebook.write(f"import os\nMODEL = READY = None\ndef load():\n    global MODEL\n    MODEL = os.urandom(8)\n{use}")
    notebook.run("import LIB\nmodels = set(~task(lambda _: LIB.f()).each(range(12)))")
    assert notebook.value("len(models) <= 2, None in models") == "(True, False)"


def test_a_reload_that_finds_a_syntax_error_leaves_the_imported_version(notebook):
    notebook.write("def f():\n    return 1")
    notebook.run(CALL)
    notebook.write("def f(:\n    return 2")
    notebook.refusal("importlib.reload(LIB)")
    assert notebook.both("f()") == "1"


def test_a_reload_that_fails_half_way_is_refused_until_one_succeeds(notebook):
    notebook.write("def f():\n    return 1")
    notebook.run(CALL)
    notebook.write("def f():\n    return 2\n1 / 0")
    notebook.refusal("importlib.reload(LIB)")
    assert "importlib.reload(LIB)" in notebook.refusal("f.delay()")
    notebook.write("def f():\n    return 3")
    notebook.run("importlib.reload(LIB)")
    assert notebook.both("f()") == "3"


@pytest.mark.parametrize("start", [b"\xef\xbb\xbfS = '\xc3\xa9'", b"# coding: latin-1\r\nS = '\xe9'"])
def test_a_file_in_another_encoding_that_is_then_deleted(notebook, start):
    file = notebook.folder / f"{notebook.name}.py"
    file.write_bytes(start + b"\r\ndef f():\r\n    return S\r\n")
    notebook.run(f"importlib.invalidate_caches()\n{CALL}")
    file.unlink()
    assert notebook.both("f()") == "'é'"


def test_circular_and_star_imports(notebook):
    notebook.write("from .a import *", "LIB/__init__.py")
    notebook.write("RATES = {'a': 1}\nfrom . import b\ndef f():\n    return b.g(), RATES", "LIB/a.py")
    notebook.write("from .a import RATES\ndef g():\n    return RATES['a']", "LIB/b.py")
    notebook.run(CALL + "\nLIB.RATES['a'] = 2")
    assert notebook.both("f()") == "(2, {'a': 2})"


def test_a_large_table_of_short_rows_is_followed_from_cell_to_cell(notebook):
    notebook.write("RATE = 1\nROWS = [[1] * 100 for _ in range(300)]\ndef f():\n    return ROWS[7][7] * RATE")
    notebook.run(CALL + "\nLIB.ROWS[7][7] = 2\nfirst = f.delay()\nLIB.RATE = 2\nsecond = f.delay()")
    assert notebook.value("first.get(), second.get()") == "(2, 4)"
    notebook.run("LIB.ROWS[7][7] = 1")
    assert notebook.both("f()") == "2"


def test_a_connection_that_a_setter_put_in_the_place_of_the_modules_own_is_refused(notebook):
    notebook.write("""
        import sqlite3
        database = sqlite3.connect(":memory:")
        def use(file):
            global database
            database = sqlite3.connect(file)
    """)
    notebook.run(CALL + "\nLIB.use('other.db')")
    try:
        assert "LIB.database" in notebook.refusal("f.delay()")
    finally:
        notebook.run("importlib.reload(LIB)")


def test_autoreload_takes_in_an_edit_to_what_a_module_makes_for_itself(new_notebook):
    notebook = new_notebook()
    source = (
        "import sqlite3\ndb = sqlite3.connect({!r})\ndef f():\n    return db.execute('pragma database_list').fetchone()"
    )
    notebook.write(source.format("old.db"))
    notebook.run(f"{START}\n%load_ext autoreload\n%autoreload 2")
    notebook.run(CALL)
    notebook.write(source.format("new.db"))
    assert notebook.run("f.delay();").stderr == ""
    assert "new.db" in notebook.both("f()")
