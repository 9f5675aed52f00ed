"""All that a result depends on, apart from files, as named parts. `why()` names the ones that changed."""

import hashlib
import os
import sys
from collections.abc import Mapping
from typing import Any, Final

from nbtasks import signals
from nbtasks.codec.fingerprint import CannotFingerprint, Fingerprinter
from nbtasks.codec.pickling import PYTHON
from nbtasks.codec.survey import Survey, library_versions
from nbtasks.tasks.files.mentions import Mentions
from nbtasks.tasks.internals import internals_of, overrides_call, parameters_of
from nbtasks.tasks.request import Attempt, Request
from nbtasks.tasks.task import Task

_ARGUMENT: Final = "the argument "
_ALL_CODE: Final = "its code"


def digest(value: Any) -> str:
    return Fingerprinter().digest(value).hex()[:32]


class Key:
    """Raises `CannotFingerprint`, naming the part. A part's name has to read well before "changed"."""

    def __init__(self, task: Task[Any, Any], request: Request, attempt: Attempt) -> None:
        code, arguments = Survey({}), Survey()
        given = _arguments(task, request, attempt, arguments)
        reached = _code(task, code)
        receivers = _receivers(code)
        self.mentions = Mentions(code, arguments)
        self.libraries = code.libraries | arguments.libraries
        self.mapped = code.mapped | arguments.mapped
        self.parts: dict[str, str] = {
            **given,
            **reached,
            **receivers,
            **_libraries(self.libraries),
            **{f"the environment variable {name}": digest(text) for name, text in self.mentions.variables.items()},
            "the working folder": digest(os.getcwd()),
            "the way it is called": digest([attempt.call.over, attempt.call.json]),
        }
        if request.headers:  # they may say whose data it works on
            self.parts["a header"] = digest(sorted(request.headers.items()))

    @property
    def whole(self) -> str:
        return digest(sorted(self.parts.items()))

    @property
    def of_arguments(self) -> str:
        return digest(sorted(item for item in self.parts.items() if item[0].startswith(_ARGUMENT)))

    def differences(self, earlier: Mapping[str, str]) -> list[str]:
        changed = [name for name, part in self.parts.items() if earlier.get(name, part) != part]
        if any(name.startswith("the code of") for name in changed):
            return [name for name in changed if name != _ALL_CODE]
        return changed or sorted(self.parts.keys() ^ earlier.keys())


def _part(name: str, value: Any, survey: Survey) -> str:
    try:
        return _short(survey.digest(value))
    except CannotFingerprint:
        raise CannotFingerprint(name) from None


def _short(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _arguments(task: Task[Any, Any], request: Request, attempt: Attempt, survey: Survey) -> dict[str, str]:
    named = {f"number {at + 1}": value for at, value in enumerate(request.args)} | request.kwargs
    signature = parameters_of(task)
    ignored = internals_of(task).cache_ignore
    if signature and not attempt.call.over and not overrides_call(task):
        bound = signature.bind(*request.args, **request.kwargs)  # f(1), f(x=1) and a default of 1 are the same call
        bound.apply_defaults()
        named = dict(bound.arguments)
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                named[name] = {key: value for key, value in named[name].items() if key not in ignored}
    parts = {_ARGUMENT + name: value for name, value in named.items() if name not in ignored}
    return {name: _part(name, value, survey) for name, value in parts.items()}


def _code(task: Task[Any, Any], survey: Survey) -> dict[str, str]:
    parts = {_ALL_CODE: _part(_ALL_CODE, task, survey)}
    parts.update({f"the global {name}": _short(data) for name, data in survey.digest_variables().items()})
    for function in survey.functions:  # these add nothing to the key but a better reason
        parts.setdefault(f"the code of {function.__qualname__}", digest(function.__code__))
    return parts


def _receivers(code: Survey) -> dict[str, str]:
    """They set the process up for the step. Their connections and tallies cannot be compared, and are left out."""
    parts = {}
    for signal in (signals.worker_process_init, signals.task_prerun):
        name = f"a {signal.name} receiver"
        survey = Survey({})
        whole = _part(name, list(signal.receivers.values()), survey)
        if signal is signals.task_prerun and survey.variables:
            for values in survey.variables.values():
                values[:] = [value for value in values if isinstance(value, str | int | float | tuple)]
        parts[name] = digest([whole, survey.digest_variables(skip_failures=True)])
        code.texts |= survey.texts
    return parts


def _libraries(names: set[str]) -> dict[str, str]:
    installed = sorted(names - sys.stdlib_module_names - {"nbtasks"})
    return {"the version of Python": PYTHON} | {f"the library {it}": digest(library_versions(it)) for it in installed}
