"""The manual's Python runs. `make docs` checks its links."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    """Each Python block, padded to its place in the page, and whether it is meant to be run."""
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(r"(<!-- not run -->\n+)?^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield "\n" * text.count("\n", 0, found.start(2)) + found[2], not found[1]


# The tutorial is made of scripts and commands, and has a test of its own.
RUN_HERE = [page for page in PAGES if any(blocks(page)) and page.name != "tutorial.md"]


@pytest.mark.parametrize("page", RUN_HERE, ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.setattr(module, "__file__", str(page), raising=False)
    for source, runs in blocks(page):
        code = compile(source, page, "exec")
        if runs:
            exec(code, vars(module))
