"""Reading HTML as a person would."""

from html.parser import HTMLParser

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'\\N&lt;\x00\x1b[2J\u202e名前"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += [name for name, _ in attributes]

    def handle_data(self, data):
        if self.lasttag != "style":
            self._texts.append(data)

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
