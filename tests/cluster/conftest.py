import os

import psutil
import pytest

from cluster.connection import private_ray
from tests import fork_server
from tests.project import ROOT, Project


@pytest.fixture
def project(tmp_path, model):
    return Project(tmp_path, model)


@pytest.fixture(scope="session")
def fork_variables():
    with fork_server.serving() as variables:
        yield variables


@pytest.fixture
def forked_workers(fork_variables, monkeypatch):
    """The runs that the test starts have workers that need not import torch."""
    for name, value in fork_variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # where Ray finds the hook


@pytest.fixture(scope="module")
def shared_ray():
    with private_ray() as address:
        yield address


@pytest.fixture
def address(shared_ray, forked_workers):
    """One private Ray for a module's runs, which join it with --address."""
    return shared_ray


@pytest.fixture
def background():
    """Starts commands, and stops any that the test leaves running."""
    started = []

    def start(command, **options):
        started.append(psutil.Popen(command, **options))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            process.terminate()
            process.wait(60)
