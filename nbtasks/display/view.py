"""What every live view has: parts of a page, a copy to save, and answers to clicks. It knows no widgets."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup


@dataclass(frozen=True)
class Parts:
    """A page, from the top. Each part is sent only when it has changed."""

    summary: str = ""
    curves: str = ""
    results: str = ""
    tabs: str = ""
    details: str = ""


class View(ABC):
    """`act` is called on a thread of its own, so that the page moves meanwhile. The rest is called one at a time."""

    parts = Parts()
    at_rest = False  # nothing is expected to change
    milestone: object = None  # when this changes, the saved copy is renewed at once
    fetch_line = ""  # the code that shows the same in another kernel

    @abstractmethod
    def refresh(self) -> float:
        """Bring `parts` up to date, and say in how many seconds to do so again."""

    @abstractmethod
    def saved(self) -> Markup:
        """The same for where there is no kernel."""

    @abstractmethod
    def look(self, request: dict[str, Any]) -> None:
        """Take a click that only changes what is shown."""

    @abstractmethod
    def act(self, request: dict[str, Any]) -> Markup | None:
        """Do what the request's "do" says, and return what there is to tell."""

    def prepare(self) -> None:  # noqa: B027
        """Do work that makes later clicks quick. Called after the page has been sent."""

    def has_ended_unseen(self) -> bool:
        """Whether the store has a final state that it does not show yet."""
        return False
