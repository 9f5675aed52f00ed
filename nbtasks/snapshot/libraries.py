"""The process-wide settings of libraries that change a result or a picture: how to read and write each."""

import builtins
import copy
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final, NamedTuple

Values = Mapping[str, Any]


class Library(NamedTuple):
    """Each function is given the imported module."""

    read: Callable[[Any], Values]
    write: Callable[[Any, str, Any], object]
    defaults: Callable[[Any], Values]
    glance: Callable[[Any], Any] | None = None  # changes whenever `read` would, where that is too slow for each step
    cosmetic: tuple[str, ...] = ()  # the beginnings of the names that only say how things look, or what raises

    def watch(self, module: Any) -> Callable[[], bool]:
        """A quick test of whether its settings are still as they are now."""
        glance = self.glance or self.read
        seen = _copied(glance(module))
        return lambda: glance(module) == seen


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {name: _copied(item) for name, item in value.items()}
    return copy.copy(value) if type(value) is list else value


def loaded_libraries(just_imported: str = "") -> Iterator[tuple[str, Library, Any]]:
    for name, library in LIBRARIES.items():
        module = sys.modules.get(name)
        if module is not None and (name == just_imported or not getattr(module.__spec__, "_initializing", False)):
            yield name, library, module


def _accessors(**settings: tuple[Callable[[Any], Any], Callable[[Any, Any], object], Any]) -> Library:
    """From a getter, a setter and a default for each setting."""
    getters = {name: getter for name, (getter, _, _) in settings.items()}
    return Library(
        read=lambda module: {name: getter(module) for name, getter in getters.items()},
        write=lambda module, name, value: settings[name][1](module, value),
        defaults=lambda module: {name: default for name, (_, _, default) in settings.items()},
    )


# decimal


def _decimal_values(context: Any) -> Values:
    values = {name: getattr(context, name) for name in ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")}
    return {**values, "traps": dict(context.traps)}


def _decimal_glance(decimal: Any) -> Any:
    context = decimal.getcontext()
    return (
        context.prec,
        context.rounding,
        context.Emin,
        context.Emax,
        context.capitals,
        context.clamp,
        context.traps.copy(),
    )


def _write_decimal(decimal: Any, name: str, value: Any) -> None:
    context = decimal.getcontext().copy()
    setattr(context, name, value)
    decimal.setcontext(context)


# warnings


class _ByName(type):
    """A warning category that is known by its name, so that its library need not be imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(f"{base.__module__}.{base.__name__}" == cls.__name__ for base in other.__mro__)


_IGNORED_BY_DEFAULT: Final = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)


def _users_filters(module: Any) -> list[Any]:
    """Up to the last that raises, or that hides a whole category. Libraries add many narrow ones for themselves."""
    count = 0
    for place, (action, message, category, where, _) in enumerate(module.filters, 1):
        is_broad = not (message or where) and category not in _IGNORED_BY_DEFAULT
        if action == "error" or (action == "ignore" and is_broad):
            count = place
    filters: list[Any] = module.filters[:count]
    return filters


def _warning_filters(module: Any) -> list[Any]:
    return [
        (action, message, _category_name(category), where, line)
        for action, message, categories, where, line in _users_filters(module)
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]


def _category_name(category: type) -> str:
    return category.__name__ if isinstance(category, _ByName) else f"{category.__module__}.{category.__name__}"


def _write_warning_filters(module: Any, name: str, filters: list[Any]) -> None:
    others = module.filters[len(_users_filters(module)) :]
    module.resetwarnings()
    for action, message, category, where, line in filters:
        home, _, own_name = category.partition(".")
        kind = getattr(builtins, own_name) if home == "builtins" else _ByName(category, (Warning,), {})
        module.filters.append((action, message, kind, where, line))
    module.filters += others


# NumPy

_NUMPY_DEFAULTS: Final = {
    **{"errors.divide": "warn", "errors.over": "warn", "errors.under": "ignore", "errors.invalid": "warn"},
    **{"print.edgeitems": 3, "print.threshold": 1000, "print.floatmode": "maxprec", "print.precision": 8},
    **{"print.suppress": False, "print.linewidth": 75, "print.nanstr": "nan", "print.infstr": "inf"},
    **{"print.sign": "-", "print.legacy": False, "print.formatter": None},
}


def _numpy_glance(numpy: Any) -> dict[str, Any]:
    return {"errors": numpy.geterr(), "print": numpy.get_printoptions()}


def _write_numpy(numpy: Any, name: str, value: Any) -> None:
    group, _, option = name.partition(".")
    if group == "errors":
        numpy.seterr(**{option: value})
    else:  # any call resets the formatter
        numpy.set_printoptions(**{"formatter": numpy.get_printoptions()["formatter"], option: value})


def _flat(nested: Values, prefix: str = "") -> Values:
    values: dict[str, Any] = {}
    for name, value in nested.items():
        if type(value) is dict and name != "formatter":
            values.update(_flat(value, f"{prefix}{name}."))
        else:
            values[prefix + name] = value
    return values


# pandas


def _pandas_options(pandas: Any) -> Any:
    return pandas._config.config._global_config


def _pandas_defaults(pandas: Any) -> Values:
    return {name: option.defval for name, option in pandas._config.config._registered_options.items()}


def _write_pandas(pandas: Any, name: str, value: Any) -> None:
    with warnings.catch_warnings(action="ignore"):  # the sender has been told if it is deprecated
        pandas.set_option(name, value)


# Matplotlib

_OF_THE_FRONT_END: Final = ("backend", "backend_fallback", "interactive")


def _rc_values(parameters: Any) -> Values:
    """Through `dict`, since asking for the backend would choose one."""
    return {name: value for name, value in dict.items(parameters) if name not in _OF_THE_FRONT_END}


# Polars

_POLARS_DEFAULTS: Final = {
    "set_fmt_float": "mixed",
    "set_thousands_separator": "",
    "set_decimal_separator": ".",
    "set_trim_decimal_zeros": False,
}


def _write_polars(polars: Any, name: str, value: Any) -> None:
    saved = json.loads(polars.Config.save())
    saved["direct" if name.startswith("set_") else "environment"][name] = value
    polars.Config.load(json.dumps(saved))


LIBRARIES: Final = {
    "sys": _accessors(
        recursion_limit=(lambda sys: sys.getrecursionlimit(), lambda sys, limit: sys.setrecursionlimit(limit), 1000),
        int_digits=(lambda sys: sys.get_int_max_str_digits(), lambda sys, n: sys.set_int_max_str_digits(n), 4300),
    )._replace(glance=lambda sys: (sys.getrecursionlimit(), sys.get_int_max_str_digits()), cosmetic=("",)),
    "warnings": Library(
        read=lambda module: {"filters": _warning_filters(module)},
        write=_write_warning_filters,
        defaults=lambda module: {"filters": []},
        glance=lambda module: module.filters,
        cosmetic=("",),
    ),
    "decimal": Library(
        read=lambda decimal: _decimal_values(decimal.getcontext()),
        write=_write_decimal,
        defaults=lambda decimal: _decimal_values(decimal.Context(28, decimal.ROUND_HALF_EVEN)),
        glance=_decimal_glance,
    ),
    "locale": Library(
        read=lambda locale: {
            name: locale.setlocale(getattr(locale, name))
            for name in ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")
        },
        write=lambda locale, name, value: locale.setlocale(getattr(locale, name), value),
        defaults=lambda locale: dict.fromkeys(("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"), "C"),
        glance=lambda locale: locale._setlocale(locale.LC_ALL),
    ),
    "calendar": _accessors(
        first_weekday=(lambda calendar: calendar.firstweekday(), lambda calendar, day: calendar.setfirstweekday(day), 0)
    )._replace(glance=lambda calendar: calendar.c._firstweekday),
    "csv": _accessors(
        field_size_limit=(lambda csv: csv.field_size_limit(), lambda csv, limit: csv.field_size_limit(limit), 131072)
    )._replace(glance=lambda csv: csv.field_size_limit(), cosmetic=("",)),
    "numpy": Library(
        read=lambda numpy: _flat(_numpy_glance(numpy)),
        write=_write_numpy,
        defaults=lambda numpy: _NUMPY_DEFAULTS,
        glance=_numpy_glance,
        cosmetic=("",),
    ),
    "pandas": Library(
        read=lambda pandas: _flat(_pandas_options(pandas)),
        write=_write_pandas,
        defaults=_pandas_defaults,
        glance=_pandas_options,
        cosmetic=("display.", "styler.", "plotting."),
    ),
    "sklearn": Library(
        read=lambda sklearn: sklearn.get_config(),
        write=lambda sklearn, name, value: sklearn.set_config(**{name: value}),
        defaults=lambda sklearn: sklearn._config._global_config,  # `set_config` changes a copy for its thread
        cosmetic=("display", "print_"),
    ),
    "matplotlib": Library(
        read=lambda matplotlib: _rc_values(matplotlib.rcParams),
        write=lambda matplotlib, name, value: dict.__setitem__(matplotlib.rcParams, name, value),
        defaults=lambda matplotlib: _rc_values(matplotlib.rcParamsDefault),
        glance=lambda matplotlib: list(dict.values(matplotlib.rcParams)),
        cosmetic=("",),
    ),
    "polars": Library(
        read=lambda polars: polars.Config.state(),
        write=_write_polars,
        defaults=lambda polars: dict.fromkeys(polars.Config.state()) | _POLARS_DEFAULTS,
        cosmetic=("POLARS_FMT", "POLARS_TABLE", "set_"),
    ),
    "torch": _accessors(
        default_dtype=(
            lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
            "float32",
        ),
        default_device=(
            lambda torch: str(torch.get_default_device()),
            lambda torch, name: torch.set_default_device(None if name == "cpu" else name),
            "cpu",
        ),
        grad_enabled=(lambda torch: torch.is_grad_enabled(), lambda torch, on: torch.set_grad_enabled(on), True),
        deterministic=(
            lambda torch: torch.get_deterministic_debug_mode(),
            lambda torch, mode: torch.set_deterministic_debug_mode(mode),
            0,
        ),
        matmul_precision=(
            lambda torch: torch.get_float32_matmul_precision(),
            lambda torch, precision: torch.set_float32_matmul_precision(precision),
            "highest",
        ),
        cudnn_deterministic=(
            lambda torch: torch.backends.cudnn.deterministic,
            lambda torch, on: setattr(torch.backends.cudnn, "deterministic", on),
            False,
        ),
        cudnn_benchmark=(
            lambda torch: torch.backends.cudnn.benchmark,
            lambda torch, on: setattr(torch.backends.cudnn, "benchmark", on),
            False,
        ),
    ),
}


def changed_settings(library: Library, module: Any) -> dict[str, Any]:
    defaults = library.defaults(module)
    return {name: value for name, value in library.read(module).items() if value != defaults.get(name, value)}
