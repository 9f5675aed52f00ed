"""Mail, for remote control."""

from abc import ABC, abstractmethod


class Mail(ABC):
    """Named boxes of text messages. Each message is collected once."""

    @abstractmethod
    def post(self, box: str, message: str) -> None:
        """Leave a message. One that is not collected within a minute may be dropped."""

    @abstractmethod
    def collect(self, box: str, timeout: float) -> list[str]:
        """Take a box's messages in order, blocking for at most `timeout` seconds until it has one."""
