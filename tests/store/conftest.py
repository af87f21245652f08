import pytest

from rollouts.scheduler import events
from rollouts.store.run_dir import RunDir
from tests.store.feeding import Feeder, new_store


@pytest.fixture
def feeder(tmp_path):
    """Trajectories 0 and 1 are trained from version 2; 6 is on its second attempt."""
    with new_store(tmp_path) as store:
        feeder = Feeder(store)
        feeder.sample(0)
        for trajectory in (2, 3, 4, 5, 0, 1):
            feeder.finish(trajectory, 1.0 if trajectory % 2 else -1.0)
        feeder.sample(6)
        feeder.tell(events.AttemptFailed(6, 1, "boom\x1b[2J"))
        feeder.sample(6, attempt=2)
        feeder.sample(6)  # late, from the attempt that failed
        feeder.tell(events.TrajectoryFinished(6, 1, 1.0, "terminated"))
        feeder.tell(events.AttemptFailed(7, 1, "for good\x1b[2J", retryable=False))
    return feeder


@pytest.fixture
def run_dir(feeder, tmp_path):
    return RunDir(tmp_path)
