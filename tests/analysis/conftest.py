from types import SimpleNamespace

import pytest

from rollouts.driver import coordinator


@pytest.fixture
def clock(monkeypatch):
    """The coordinator's, which moves only when `now` is set."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = clock.time = lambda: clock.now
    monkeypatch.setattr(coordinator, "time", clock)
    return clock
