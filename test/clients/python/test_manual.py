"""The snippets in docs/orms.md are the code that the client tests run."""

import re
from pathlib import Path

import pytest
from support import ROOT

SOURCES = {"python": "*.py", "js": "*.test.js", "ruby": "*.rb", "java": "*.java"}


def without_layout(code):
    return " ".join(code.split())


@pytest.mark.parametrize("language", SOURCES)
def test_snippets_are_tested_code(language):
    page = (ROOT / "docs/orms.md").read_text()
    snippets = re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    files = Path(__file__).parents[1].glob(f"*/{SOURCES[language]}")
    tested = without_layout("".join(file.read_text() for file in files))
    assert snippets
    for snippet in snippets:
        assert without_layout(snippet) in tested, snippet
