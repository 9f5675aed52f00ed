"""What a failure's local variables must not take into the store: passwords from the environment, and the secret."""

import os
import re
from typing import Final

from nbtasks.current import current_app

_SENSITIVE: Final = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH(?!OR)|DSN|COOKIE", re.IGNORECASE)
_WITH_PASSWORD: Final = re.compile(r"://[^/]*:.*@")
SHORTEST: Final = 6  # shorter values would match by chance


def confidential_texts() -> list[bytes]:
    """A value that holds one of these is left out. PATH is there to catch any copy of the whole environment."""
    conf = current_app().conf
    texts = [
        value
        for name, value in [*os.environ.items(), ("secret", conf.secret or ""), ("", conf.broker_url or "")]
        if name == "PATH" or _WITH_PASSWORD.search(value) or (_SENSITIVE.search(name) and not value.startswith("/"))
    ]
    return [os.fsencode(text) for text in texts if len(text) >= SHORTEST]
