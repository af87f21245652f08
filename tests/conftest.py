import gc
import os
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_OFFLINE"] = "1"  # no test talks to anything but loopback
if not Path("/dev/nvidiactl").exists():  # before anything imports Triton
    os.environ["TRITON_INTERPRET"] = "1"
# Two test processes share the cores. So no thread spins as it waits, and Ray's workers, which would
# lower their own priority, are not starved by the other process.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "RAY_worker_niceness": "0"}
os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.append(f"{sys.prefix}/triton")  # where make puts it, for a build of torch that has none

STORED_RUNS = Path(__file__).with_name("stored_runs")
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=100, **_COMMON)
settings.register_profile("long", derandomize=False, max_examples=5000, **_COMMON)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--vllm", metavar="PYTHON", help="by default, the CPU build")
    parser.addoption("--sglang", metavar="PYTHON", help="by default, a stand-in")
    parser.addoption("--agentenv-spec", type=Path, help="its openapi.yml, to validate against")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test modules import stays to the end, so the collector need never search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
async def agentenv(request, monkeypatch):
    from tests.servers.agentenv_stand_in import serving

    async with serving(monkeypatch, request.config.option.agentenv_spec) as stand_in:
        yield stand_in


@pytest.fixture(scope="session")
def servers(request, tmp_path_factory):
    from tests.servers.launcher import Launcher

    options = request.config.option
    with Launcher(tmp_path_factory.mktemp("servers"), options.vllm, options.sglang) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests import tiny

    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(params=sorted(STORED_RUNS.glob("*.tar.xz")), ids=lambda e: e.name)
def stored(request, tmp_path, monkeypatch):
    """A project with a killed run that an earlier release wrote, in the current directory."""
    from tests.project import Project

    project = Project(tmp_path, "gone")
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return project
