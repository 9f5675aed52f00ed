"""What a function's bytecode says that it may import, read and change."""

import contextlib
import dis
import importlib.util
import inspect
import itertools
import re
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, Final, NamedTuple

_IMPORTERS: Final = frozenset({"import_module", "__import__", "import_string", "run_module"})
_PICKLERS: Final = frozenset({"pickle", "joblib", "dill", "cloudpickle", "torch", "shelve"})
_UNPICKLERS: Final = frozenset({"read_pickle", "Unpickler", "allow_pickle"})
_MUTATORS: Final = frozenset({"update", "setdefault", "append", "extend", "insert", "add"})
_EVALUATORS: Final = frozenset({"eval", "exec", "globals"})
_QUERIES: Final = frozenset({"query", "sql", "execute"})
_IDENTIFIER: Final = re.compile(r"[^\W\d]\w*")
_QUERY_VARIABLE: Final = re.compile(r"@([^\W\d]\w*)")
_QUERY_TABLE: Final = re.compile(r"\b(?:from|join)\s+(\w+)", re.IGNORECASE)


class Import(NamedTuple):
    level: int  # how many dots it begins with
    name: str


class Uses(NamedTuple):
    """Of a code object and of all that are defined inside it."""

    imports: tuple[Import, ...]  # `from a import b` gives both `a` and `a.b`, which may be no module
    words: frozenset[str]  # its globals, attributes and keywords


_uses: weakref.WeakKeyDictionary[CodeType, Uses] = weakref.WeakKeyDictionary()


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of each function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def uses_of(code: CodeType) -> Uses:
    if code not in _uses:
        parts = list(nested(code))
        words = {word for part in parts for word in (*part.co_names, *_keywords(part))}
        _uses[code] = Uses(tuple(found for part in parts for found in _imports(part)), frozenset(words))
    return _uses[code]


def _keywords(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if type(constant) is tuple:
            yield from (item for item in constant if type(item) is str and item.isidentifier())


def _imports(code: CodeType) -> Iterator[Import]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield Import(level.argval, step.argval)
            for name in taken.argval or ():
                yield Import(level.argval, f"{step.argval}.{name}".lstrip("."))


def borrowed_globals(module: CodeType, namespace: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """What a module's own code takes from others, as by `from a import b` or `b = a.b`: each one's module and name."""
    borrowed, home = {}, ""
    steps = [step for step in dis.get_instructions(module) if step.opname != "EXTENDED_ARG"]
    for earlier, before, step, after in zip(steps, steps[1:], steps[2:], steps[3:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):  # a relative import outside a package
                home = importlib.util.resolve_name("." * earlier.argval + step.argval, namespace.get("__package__"))
            if before.argval == ("*",) and home in sys.modules:
                borrowed.update({name: (home, name) for name in list(vars(sys.modules[home])) if name[0] != "_"})
        elif after.opname != "STORE_NAME":
            continue
        elif step.opname == "IMPORT_FROM":
            borrowed[after.argval] = home, step.argval
        elif (before.opname, step.opname) == ("LOAD_NAME", "LOAD_ATTR") and inspect.ismodule(
            namespace.get(before.argval)
        ):
            borrowed[after.argval] = namespace[before.argval].__name__, step.argval
        else:
            borrowed.pop(after.argval, None)
    return borrowed


def may_unpickle(words: frozenset[str]) -> bool:
    has_loader = not words.isdisjoint(("load", "loads", "shelve"))
    return (has_loader and not words.isdisjoint(_PICKLERS)) or not words.isdisjoint(_UNPICKLERS)


def may_import_by_name(words: frozenset[str]) -> bool:
    return not words.isdisjoint(_IMPORTERS)


def may_name_globals_in_strings(code: CodeType) -> bool:
    words = uses_of(code).words
    return not (words.isdisjoint(_EVALUATORS) and words.isdisjoint(_QUERIES))


def globals_named_in_strings(function: FunctionType) -> dict[str, Any]:
    """As in `df.query("x > @limit")`, `eval("RATE * 2")`, `globals()["RATE"]` and `duckdb.sql("from frame")`."""
    code, namespace = function.__code__, function.__globals__
    if not may_name_globals_in_strings(code):
        return {}
    text = "\n".join(constant for part in nested(code) for constant in part.co_consts if type(constant) is str)
    names = _QUERY_VARIABLE.findall(text)
    names += [name for name in _QUERY_TABLE.findall(text) if hasattr(type(namespace.get(name)), "__arrow_c_stream__")]
    if not _EVALUATORS.isdisjoint(globals_read(code)):  # not a method, such as a model's `eval`
        names += _IDENTIFIER.findall(text.replace(function.__doc__ or "", ""))
    return {name: namespace[name] for name in names if name in namespace and not name.startswith("__")}


def names_in(code: CodeType, *operations: str) -> list[str]:
    """What these operations name, in the code and in the functions inside it, in the order of their first use."""
    steps = (step for part in nested(code) for step in dis.get_instructions(part))
    return list(dict.fromkeys(step.argval for step in steps if step.opname in operations))


def globals_read(code: CodeType) -> set[str]:
    return set(names_in(code, "LOAD_GLOBAL"))


def globals_rebound(code: CodeType) -> set[str]:
    return set(names_in(code, "STORE_GLOBAL"))


def globals_kept_up(module: CodeType) -> set[str]:
    """Those that it rebinds after a look at one of them, as a counter or a lazy loader does and a setter does not."""
    kept: set[str] = set()
    for uses in _global_uses(module):
        rebound = {name for operation, name in uses if operation == "STORE_GLOBAL"}
        first_use = next((operation for operation, name in uses if name in rebound), None)
        if first_use == "LOAD_GLOBAL":
            kept |= rebound
    for part in nested(module):
        if part.co_name == "__getattr__" and "globals" in part.co_names:  # it stores what it makes
            kept.update(_keywords(part), (constant for constant in part.co_consts if type(constant) is str))
    return kept


def names_set_together(module: CodeType) -> list[set[str]]:
    """For each of its functions but constructors, the globals, attributes or nonlocals that it sets."""
    groups = [{name for operation, name in uses if operation == "STORE_GLOBAL"} for uses in _global_uses(module)]
    groups += [set(names_in(part, "STORE_DEREF")).intersection(part.co_freevars) for part in _functions(module)]
    return groups + [set(names_in(part, "STORE_ATTR")) for part in _functions(module) if part.co_name != "__init__"]


def _functions(module: CodeType) -> list[CodeType]:
    return [part for part in nested(module) if part.co_flags & inspect.CO_NEWLOCALS]


def _global_uses(module: CodeType) -> list[list[tuple[str, str]]]:
    """Each function's loads and stores of globals, in order. A loader's stores count as those of its callers too."""
    own = {
        part: [
            (step.opname, step.argval)
            for step in dis.get_instructions(part)
            if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")
        ]
        for part in _functions(module)
    }
    stores = {part.co_qualname: [use for use in uses if use[0] == "STORE_GLOBAL"] for part, uses in own.items()}
    found = []
    for uses in own.values():
        with_callees = []
        for operation, name in uses:
            with_callees += [(operation, name), *stores.get(name, ())]
        found.append(with_callees)
    return found


def globals_filled(code: CodeType) -> set[str]:
    """Those that it changes in place, as in `STATE["db"] = ...`, `STATE.db = ...` and `STATE.update(...)`."""
    filled = set()
    for part in nested(code):
        steps = list(dis.get_instructions(part))
        for step, after in itertools.pairwise(steps):
            calls_mutator = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _MUTATORS
            if step.opname == "LOAD_GLOBAL" and (calls_mutator or after.opname == "STORE_ATTR"):
                filled.add(step.argval)
        starts = {_start(step): step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        filled.update(
            starts[_start(step)] for step in steps if step.opname == "STORE_SUBSCR" and _start(step) in starts
        )
    return filled


def _start(step: dis.Instruction) -> Any:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def meaning(code: CodeType) -> tuple[Any, ...]:
    """Equal for one function wherever in a file, and with whatever around it, it was compiled."""
    steps = []
    for step in dis.get_instructions(code):
        if step.opname in ("PUSH_NULL", "NOP", "EXTENDED_ARG"):
            continue
        argument = None if step.opcode in (*dis.hasjrel, *dis.hasjabs) else step.argval
        if isinstance(argument, CodeType):
            argument = meaning(argument)
        steps.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), type(argument), argument))
    return tuple(steps)
