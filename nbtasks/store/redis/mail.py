"""Mail, for remote control."""

import time

from nbtasks.store.contract.mail import Mail
from nbtasks.store.redis.base import RedisBase
from nbtasks.store.redis.layout import name


class RedisMail(RedisBase, Mail):
    """The scripts are in lua/mail.lua."""

    def post(self, box: str, message: str) -> None:
        self._call("post", name(box), message.encode(), once=True)

    def collect(self, box: str, timeout: float) -> list[str]:
        deadline, wake_key = time.monotonic() + timeout, self._prefix + b"mail-bell:" + name(box)
        while True:
            messages = self._call("collect", name(box), once=True, sleep=deadline - time.monotonic(), wake_key=wake_key)
            if messages or time.monotonic() >= deadline:
                return [message.decode(errors="replace") for message in messages]
