"""A trajectory as one lane of the timeline."""

from collections import defaultdict
from collections.abc import Mapping
from math import ceil

from msgspec import Struct

from rollouts.analysis.report.protocol import Row
from rollouts.base.terminal import printable
from rollouts.store.pace import Activity

COLUMNS = ["trajectory_id", "group_id", "task_id", "source", "outcome", "timeline"]
MAX_SPANS = 200
MAX_NAME_CHARS = 200

_CODES = {each.value: number for number, each in enumerate(Activity)}


class Lane(Struct, frozen=True, kw_only=True):
    id: str
    group: str
    task: str
    source: str
    outcome: str
    trained_at: int | None
    doing: list[int]
    """Each span's activity, as an index into `Activity`."""
    edges_s: list[float]
    """The times of the spans' boundaries, so there is one more than there are spans."""
    is_coarse: bool


def lane_of(row: Row, now_s: float, updates: Mapping[int, int]) -> Lane | None:
    """Returns None for a trajectory that was stored without a timeline."""
    if not (spans := row["timeline"]):
        return None
    last_s = spans[-1]["end_s"]
    edges = [*(each["start_s"] for each in spans), now_s if last_s is None else last_s]
    size, doing = ceil(len(spans) / MAX_SPANS), []
    for start in range(0, len(spans), size):
        seconds: defaultdict[str, float] = defaultdict(float)
        for number in range(start, min(start + size, len(spans))):
            seconds[spans[number]["doing"]] += edges[number + 1] - edges[number]
        doing.append(_CODES[max(seconds, key=seconds.__getitem__)])
    return Lane(
        id=row["trajectory_id"],
        group=row["group_id"],
        task=printable(row["task_id"][:MAX_NAME_CHARS]),
        source=printable(row["source"][:MAX_NAME_CHARS]),
        outcome=row["outcome"],
        trained_at=updates.get(int(row["trajectory_id"][1:])),
        doing=doing,
        edges_s=[round(each, 3) for each in (*edges[:-1:size], max(edges))],
        is_coarse=size > 1,
    )
