"""The manual's code in other languages than SQL is tested code."""

import os
import re
import subprocess
import sys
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


def test_the_readme_prints_what_it_shows(admin, direct, name):
    page = (ROOT / "README.md").read_text()
    sql, python = (
        re.search(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
        for language in ("sql", "python")
    )
    admin.execute(f'CREATE DATABASE "{name}"')
    server = {"PGHOST": direct["host"], "PGPORT": direct["port"], "PGUSER": "postgres"}
    package = {"PYTHONPATH": str(ROOT / "clients/python/src")}
    options = {"env": os.environ | server | package | {"PGDATABASE": name}, "text": True}
    subprocess.check_output(["psql", "-X", "--set=ON_ERROR_STOP=1"], input=sql, **options)
    printed = subprocess.check_output([sys.executable, "-c", python], **options)
    assert printed.splitlines() == re.findall(r"^# (.+)", python, re.MULTILINE) != []
