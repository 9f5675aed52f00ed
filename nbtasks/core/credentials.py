"""Finding this process's credentials, so that errors, output and views can leave them out.

They are the apps' secrets, and the environment's values that are named as credentials or could be ones. A name
cannot be relied on, so a value is taken for harmless only if it plainly is: a path, a number or a few short words.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Final, NamedTuple
from urllib.parse import quote, quote_plus, unquote

SHORTEST: Final = 6  # shorter values would match by chance
LONGEST_WORDS: Final = 15  # characters; more may be a passphrase

_PASSWORD_NAME: Final = re.compile(r"SECRET|PASS|CREDENTIAL|.PWD|(^|_)(PW|PIN)(_|$)")
_KEY_NAME: Final = re.compile(r"(KEY|TOKEN|AUTH|DSN|COOKIE|SALT|SIGNATURE|WEBHOOK)S?(_|\d|$)")
_PATH_NAME: Final = re.compile(r"(PATH|DIRS?|FOLDER|FILE|HOME|ROOT|PREFIX)$")
# What systems, shells and Python's own tools set, and what tracebacks and output are full of.
_SYSTEM_NAME: Final = re.compile(
    r"(OLD)?PWD|USER(NAME)?|LOGNAME|(HOST|COMPUTER)NAME|LANG(UAGE)?|LC_\w+|TZ|\w*TERM\w{0,8}|LS_COLORS|PS\d|MPLBACKEND"
    r"|CONDA_(DEFAULT_ENV|PROMPT_MODIFIER)|VIRTUAL_ENV_PROMPT|JPY_SESSION_NAME|DJANGO_SETTINGS_MODULE|\w+_VERSION"
    r"|PYTEST_\w+|NBTASKS_(?!SECRET|BROKER_URL|RESULT_BACKEND)\w+"
)
_WORDS: Final = re.compile(r"([A-Z]?[a-z]+|[A-Z]+|\d+)([-_.,:/ ]+([A-Z]?[a-z]+|[A-Z]+|\d+))*")
_PLAIN_URL: Final = re.compile(r"[\w+]+://[\w.:-]*(/[\w.-]{0,15})*")
_PASSWORD_INSIDE: Final = re.compile(r"://[^/:@]*:(.*)@|(?:password|pwd)\s*=\s*([^\s;&]+)", re.IGNORECASE)
_KEY_INSIDE: Final = re.compile(r"[\w+.-]{20,}")  # as in a header's "Bearer …", or in a JSON document


class _Known(NamedTuple):
    environment: dict[object, object]
    names: dict[str, str]  # each spelling of a credential, longest first, with where it is from


_from_settings: dict[str, str] = {}
_known: _Known | None = None


def remember(setting: str, value: str) -> None:
    """Take note of a setting that is a credential, or may hold one."""
    global _known
    _from_settings[value], _known = setting, None


def _is_path(name: str, value: str) -> bool:
    """A key in base64 can begin with a slash too, but its "folder" does not exist."""
    path = os.path.expanduser(value.split(os.pathsep)[0])
    folder = os.path.dirname(path)
    has_folder = folder not in ("", os.path.dirname(folder)) and os.path.isdir(folder)
    return has_folder or (os.path.isabs(path) and (os.path.exists(path) or bool(_PATH_NAME.search(name))))


def _is_credential(name: str, value: str) -> bool:
    if _SYSTEM_NAME.fullmatch(name) or _is_path(name, value) or _PLAIN_URL.fullmatch(value):
        return False
    if _PASSWORD_NAME.search(name) or (_KEY_NAME.search(name) and not value.isdigit()):
        return True
    return len(value) > LONGEST_WORDS or not _WORDS.fullmatch(value)


def _spellings(credential: str) -> Iterator[str]:
    """The whole and the parts that a program would take out of it, each as it may be written in a message."""
    passwords = [password for found in _PASSWORD_INSIDE.findall(credential) for password in found]
    keys = [key for key in _KEY_INSIDE.findall(credential) if not _WORDS.fullmatch(key)]
    for part in (credential, *passwords, *map(unquote, passwords), *keys):
        if len(part) >= SHORTEST:
            yield from (part, repr(part)[1:-1], json.dumps(part)[1:-1])
            yield from (quote(os.fsencode(part), safe=""), quote(os.fsencode(part)), quote_plus(os.fsencode(part)))


def _names() -> dict[str, str]:
    global _known
    environment = os.environ._data  # type: ignore[attr-defined]  # comparing it undecoded takes a microsecond
    known = _known
    if known is None or known.environment != environment:
        found = {f"${name}": value.strip() for name, value in os.environ.items()}
        sources = [(name, value) for name, value in found.items() if _is_credential(name[1:].upper(), value)]
        sources += [(name, value) for value, name in list(_from_settings.items()) if not _PLAIN_URL.fullmatch(value)]
        names = {spelling: name for name, value in sources for spelling in _spellings(value)}
        known = _known = _Known(dict(environment), dict(sorted(names.items(), key=lambda pair: -len(pair[0]))))
    return known.names


def masked(text: str) -> str:
    """The text with the name of each credential in its place, as in "‹$API_TOKEN›"."""
    for spelling, name in _names().items():
        if spelling in text:
            text = text.replace(spelling, f"‹{name}›")
    return text


def starred(data: bytes) -> bytes:
    """The bytes with as many stars in the place of each credential, which leaves a pickle whole."""
    for spelling in map(os.fsencode, _names()):
        data = data.replace(spelling, b"*" * len(spelling))
    return data


def are_in(data: bytes) -> bool:
    """Whether the bytes hold a credential or, as their holding PATH shows, a copy of the whole environment."""
    search_path = os.environ.get("PATH", "")
    copies = [search_path] if os.pathsep in search_path else []
    return any(os.fsencode(text) in data for text in (*_names(), *copies))
