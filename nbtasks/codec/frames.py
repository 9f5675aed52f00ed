"""A stored frame as a real one again, which a traceback can show and a debugger can open."""

import ast
import functools
import sys
from collections.abc import Callable
from types import CodeType, TracebackType
from typing import Any

from nbtasks.codec import sources
from nbtasks.codec.variables import AS_STORED, FrameGlobals, LazyVariables


def traceback_entry(
    frame: dict[str, Any], load: Callable[[int | None, Any], Any], inner: TracebackType | None
) -> TracebackType:
    """`load` gives one of the error's parts. Format 1 stored no globals and no parameters."""
    sources.install(frame["file"], frame["first"], frame["lines"])
    variables = LazyVariables.of(frame["locals"], load)
    variables.outer = stored_globals = LazyVariables.of(frame.get("globals", {}), load)
    module = {**getattr(sys.modules.get(frame["module"]), "__dict__", {}), "__name__": frame["module"]}
    given = set(variables)
    parameters = tuple(name for name in frame.get("parameters", ()) if name in given)
    try:
        _execute(_stub(frame, parameters), FrameGlobals(module, stored_globals), variables)
    except TypeError as error:
        entry = error.__traceback__
    assert entry
    while entry.tb_next:
        entry = entry.tb_next
        if entry.tb_frame.f_code.co_filename == frame["file"]:
            break
    for name in set(variables) - given:  # what a class body sets for itself
        del variables[name]
    entry.tb_next = inner
    return entry


def _stub(frame: dict[str, Any], parameters: tuple[str, ...]) -> CodeType:
    """Code that raises at the very place where the frame stood."""
    line, last, column, end = frame["position"]
    place: Any = {"lineno": line, "end_lineno": last, "col_offset": column, "end_col_offset": end}
    statement = ast.Raise(ast.Constant(None, **place), None, **place)
    # The function's first line has to be the code's, for a debugger's listing to show the whole function.
    start: Any = {"lineno": min(frame["first"], line), "end_lineno": last, "col_offset": 0, "end_col_offset": 0}
    block: Any = ast.ClassDef(name="frame", bases=[], keywords=[], body=[statement], decorator_list=[], **start)
    module = compile(ast.Module([block], []), frame["file"], "exec")
    code = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
    return code.replace(
        co_name=frame["name"],
        co_qualname=frame["name"],
        co_varnames=parameters,
        co_argcount=len(parameters),
        co_nlocals=len(parameters),
    )


def _execute(code: CodeType, global_names: FrameGlobals, variables: LazyVariables) -> None:
    """As `exec`, but also for code with parameters, which is what a debugger's `args` lists.

    A function would have parameters too, but its locals could not be loaded lazily.
    """
    count = code.co_argcount
    if not count:
        exec(code, global_names, variables)
        return
    import ctypes

    array: Any = ctypes.py_object * count
    arguments = array(*[AS_STORED] * count)
    _eval_code_ex()(code, global_names, variables, arguments, count, None, 0, None, 0, None, None)


@functools.cache
def _eval_code_ex() -> Callable[..., Any]:
    """`PyEval_EvalCodeEx`, from Python's stable ABI."""
    import ctypes

    an_object, pointer, count = ctypes.py_object, ctypes.c_void_p, ctypes.c_int
    types = an_object, an_object, an_object, pointer, count, pointer, count, pointer, count, pointer, pointer
    return ctypes.PYFUNCTYPE(an_object, *types)(("PyEval_EvalCodeEx", ctypes.pythonapi))
