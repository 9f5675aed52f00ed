"""Tasks that another system carries out, such as a Celery fleet."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from nbtasks.core.routing import Route
from nbtasks.tasks.task import Task


class RemoteTask(Task[..., Any], ABC):
    """Its steps go to a reserved queue, which no worker serves. No task of the same name ever stands for it."""

    @abstractmethod
    def _route(self, options: Mapping[str, Any]) -> Route:
        """Its reserved queue, given a signature's options."""

    @abstractmethod
    def _remote_fields(self) -> dict[str, Any]:
        """What its steps' calls hold in the place of code: JSON, for whatever serves that queue."""

    def _fields_of_send(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """More of the same, which depend on a signature's options."""
        return {}
