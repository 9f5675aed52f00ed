import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nbtasks
from nbtasks import exceptions
from nbtasks.canvas.options import OPTIONS
from nbtasks.core.settings import SETTINGS
from nbtasks.tasks.options import TASK_OPTIONS
from tests.support.kernels import Kernel

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    found = re.findall(r"^(<!-- not run: .*? -->\n+)?```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [code for excuse, code in found if not excuse]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    code = "\n\n".join(blocks(page))
    if re.search(r"^@task", code, re.MULTILINE):
        with Kernel(tmp_path) as kernel:
            kernel.run("%load_ext nbtasks")
            cells = [kernel.run(block) for block in blocks(page)]
            assert [cell.stderr for cell in cells if cell.stderr] == []
        return
    (script := tmp_path / "test_page.py").write_text(code)
    command = ["-m", "pytest", "-p", "no:cacheprovider", script] if "\ndef test_" in code else [script]
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("reference.md", [*nbtasks.__all__, *SETTINGS]),
        (
            "reference.md",
            [
                name
                for name, value in vars(exceptions).items()
                if isinstance(value, type) and issubclass(value, Exception)
            ],
        ),
        ("tasks.md", TASK_OPTIONS),
        ("canvas.md", OPTIONS),
    ],
)
def test_every_public_name_is_documented(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_troubleshooting_is_headed_by_real_messages():
    source = re.sub(r'"\s*\n\s*f?"', "", "".join(file.read_text() for file in ROOT.glob("nbtasks/**/*.py")))
    quoted = re.findall(r'^### "(.*)"', (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert quoted
    assert [text for text in quoted if text not in source] == []


def test_every_import_name_that_the_manual_shows_exists():
    text = "\n".join(page.read_text() for page in PAGES)
    names = set(re.findall(r"`(nbtasks(?:\.\w+)+)", text))
    names |= {f"nbtasks.{name}" for name in re.findall(r"`(integrations(?:\.\w+)+)", text)}
    for module, imported in re.findall(r"from (nbtasks[\w.]*) import (\w+(?:, \w+)*)", text):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    assert "nbtasks.integrations.celery.CeleryFleet" in names
    for name in names - {"nbtasks.celery", "nbtasks.env"}:  # a logger or queue, and a file
        pkgutil.resolve_name(name)


def test_a_cell_pasted_into_a_script_gets_the_current_apps_decorator(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from nbtasks import App, task\n"
        "app = App('pasted', worker_concurrency=1)\n"
        "@task\ndef add(x, y): return x + y\n"
        "@task(bind=True)\ndef name(self): return self.name\n"
        "print(add.app is app, add.delay(1, 2).get(60), name.delay().get(60))\n"
    )
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "True 3 pasted.name\n", done.stderr
