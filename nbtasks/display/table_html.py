"""A page of steps as HTML: the table, and a stack that has been opened."""

from typing import Any

from markupsafe import Markup

from nbtasks.display import words
from nbtasks.display.markup import button, join, sends, tag
from nbtasks.display.snapshot import StepPage, StepQuery, StepRow


def table_html(page: StepPage, selected: int | None) -> Markup:
    query = page.query
    search = tag(
        "input.search",
        type="search",
        value=query.text,
        placeholder="Search: n=7, part of a path, failed, #12",
        aria_label="Search the steps",
    )
    headers = [("number", "#"), ("task", "Step"), ("state", "State")]
    headers += [(str(place), words.one_line(name, 40)) for place, name in enumerate(page.columns)]
    headers += [("time", "Time"), ("worker", "Worker")]
    head = tag("thead", tag("tr", [_header(query, sort, title) for sort, title in headers]))
    body = tag("tbody", [_row(row, selected) for row in page.rows])
    return join(
        tag("div.toolbar", search, _filter(page)),
        tag("div.scroll", tag("table.table.rows", head, body, aria_label="Steps")),
        _pager(page, "page"),
    )


def _filter(page: StepPage) -> Markup | None:
    """What a click has narrowed the table to, as a button that undoes it."""
    said = [page.box_title, page.query.state]
    if page.query.holder:
        said.append(f"a stretch on {words.worker_name(page.query.holder)}")
    if not any(said):
        return None
    return button(f"Only {', '.join(filter(None, said))} ✕", {"steps": {}}, "chip", title="Show all steps")


def _header(query: StepQuery, sort: str, title: str) -> Markup:
    order = None
    if query.sort == sort:
        order = "descending" if query.descending else "ascending"
    request = {"sort": sort, "descending": order == "ascending"}
    return tag("th", button(title, request, "plain"), aria_sort=order, scope="col")


def _row(row: StepRow, selected: int | None) -> Markup:
    state = [tag(f"span.ink.{row.state}", words.signed(row.state))]
    if row.marks:
        state.append(tag("span.quiet", f" {row.marks}"))
    return tag(
        "tr",
        tag("td.quiet", row.number),
        tag("td", words.one_line(row.task, 40)),
        tag("td", state),
        [tag("td", tag("code", words.one_line(cell, 60))) for cell in row.cells],
        tag("td", None if row.seconds is None else words.duration(row.seconds)),
        tag("td.quiet", row.worker),
        title=row.label,
        data_key=row.number,
        aria_current="true" if row.number == selected else None,
        **sends({"step": row.number}),
    )


def _pager(page: StepPage, name: str) -> Markup:
    size = page.query.page_size
    if not page.count:
        return tag("div.pager.quiet", "No step matches.")
    if page.count <= size:
        return tag("div.pager.quiet", words.counted(page.count, "step"))
    first, last_page = page.page * size + 1, (page.count - 1) // size

    def to(sign: str, title: str, number: int) -> Markup:
        look: dict[str, Any] = {"aria_label": title, "title": title}
        if number == page.page:
            look["aria_disabled"] = "true"  # a disabled button would lose the keyboard's focus
        return button(sign, {name: number}, "round", **look)

    return tag(
        "div.pager",
        to("«", "First page", 0),
        to("‹", "Previous page", max(page.page - 1, 0)),
        tag("span.quiet", f"{first:,} to {first + len(page.rows) - 1:,} of {page.count:,}"),
        to("›", "Next page", min(page.page + 1, last_page)),
        to("»", "Last page", last_page),
    )


def stack_html(page: StepPage) -> Markup:
    cards = [
        tag(
            f"div.member.{row.state}",
            tag("span.ink", words.SIGNS.get(row.state, "?"), aria_label=row.state),
            " ",
            tag("code", row.label.removeprefix(row.task)),
            title=f"{row.label}: {row.state}",
            data_key=row.number,
            **sends({"step": row.number}),
        )
        for row in page.rows
    ]
    close = button("✕", {"stack": None}, "round", aria_label="Close the stack")
    return tag(
        "div.stack",
        tag("div.toolbar", tag("b", page.box_title), close),
        tag("div.members", cards),
        _pager(page, "stack_page"),
    )
