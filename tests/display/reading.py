"""Reading HTML as a person would."""

import json
from html.parser import HTMLParser

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'\\N&lt;\x00\x1b[2J\u202e名前"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._texts = [], [], []
        self.clickables, self._open = [], []  # each a list of its request and its texts
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += [name for name, _ in attributes]
        named = dict(attributes)
        clickable = None
        if "data-send" in named:
            clickable = [json.loads(named["data-send"]), named.get("aria-label") or ""]
            self.clickables.append(clickable)
        if tag not in ("img", "input"):
            self._open.append(clickable)

    def handle_endtag(self, tag):
        del self._open[-1:]

    def handle_data(self, data):
        if self.lasttag != "style":
            self._texts.append(data)
        for clickable in filter(None, self._open):
            clickable.append(data)

    def request_of(self, text):
        """What a click sends on the element that says just this or, failing that, on the first that has it."""
        said = [(request, " ".join(" ".join(texts).split())) for request, *texts in self.clickables]
        matching = [request for request, own in said if own == text] + [request for request, own in said if text in own]
        return matching[0] if matching else None

    @property
    def text(self):
        return " ".join(" ".join(self._texts).split())


def text_of(shown):
    return Page(shown if isinstance(shown, str) else shown._repr_html_()).text


def assert_inert(html):
    """`HOSTILE` is in it, as text only."""
    page = Page(html)
    assert "<img src" in page.text
    assert "script" not in page.tags and "onerror" not in page.attributes
    assert not set(html) & set("\x00\x1b\u202e")
    html.encode()


def sees(kernel, cell, text):
    try:
        kernel.until(lambda: text in text_of(kernel.live(cell)), timeout=60)
    except AssertionError:
        raise AssertionError(f"{text!r} is not in: {text_of(kernel.live(cell))[:3000]}") from None


def request_of(kernel, cell, text):
    return kernel.until(lambda: Page(kernel.live(cell)).request_of(text), timeout=60)


def press(kernel, cell, text):
    """Click what says this in a cell's live view, with no browser."""
    kernel.request(cell, request_of(kernel, cell, text))
