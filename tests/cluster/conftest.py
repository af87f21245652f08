import psutil
import pytest

from cluster.connection import private_ray
from tests.project import Project


@pytest.fixture
def project(tmp_path, model):
    return Project(tmp_path, model)


@pytest.fixture(scope="module")
def address():
    """One private Ray for a module's runs, which join it with --address."""
    with private_ray() as address:
        yield address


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
