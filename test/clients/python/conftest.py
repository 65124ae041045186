"""The PG* variables lead through PgBouncer; DIRECT_* lead past it."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import django
import psycopg
import pytest
from django.core.management import call_command
from django.db import connection
from support import Program


@pytest.fixture
def name():
    """A key, actor or identity that no other test uses."""
    return str(uuid.uuid4())


@pytest.fixture(scope="session")
def direct():
    return {"host": os.environ["DIRECT_HOST"], "port": os.environ["DIRECT_PORT"]}


@pytest.fixture
def admin(direct):
    """A superuser's connection, to look at what a client did."""
    with psycopg.connect(**direct, user="postgres", autocommit=True) as db:
        yield db


@pytest.fixture
def threads():
    with ThreadPoolExecutor(max_workers=24) as executor:
        yield executor


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts example programs, and ends them after the module's tests."""
    programs = []

    def start_program(example, *arguments, **env):
        log = tmp_path_factory.mktemp(example) / "output"
        programs.append(Program(log, example, arguments, env))
        return programs[-1]

    yield start_program
    for program in programs:
        program.kill()


@pytest.fixture(scope="session")
def _django():
    """Django in this process, with the example shop's settings and tables."""
    os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
    django.setup()
    call_command("migrate", verbosity=0)
    yield
    connection.close()
