"""What workers send back: lists and dicts that show as tables."""

from collections.abc import Callable
from typing import Any

from nbtasks.core.current import Shown
from nbtasks.core.tables import Table


class Replies(Shown, list[dict[str, dict[str, str]]]):
    """For each worker, `{name: {"ok": text}}` or `{name: {"error": text}}`."""

    def table(self) -> Table:
        replies = [pair for each in self for pair in each.items()]
        rows = [[name, reply.get("ok") or f"error: {reply.get('error')}"] for name, reply in replies]
        return Table("Replies", ["worker", "reply"], rows)

    def __repr__(self) -> str:
        return repr(self.table())


class Answers(Shown, dict[str, Any]):
    """Each worker's answer, by its name. `rows` turns one answer into rows of the table."""

    def __init__(
        self, answers: dict[str, Any], title: str, columns: list[str], rows: Callable[[Any], list[list[Any]]]
    ) -> None:
        super().__init__(answers)
        lines = [[name, *row] for name, answer in answers.items() for row in rows(answer)]
        self._table = Table(title, ["worker", *columns], lines)

    def table(self) -> Table:
        return self._table

    def __repr__(self) -> str:
        return repr(self.table())
