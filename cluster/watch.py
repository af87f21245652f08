"""Once a second, publishes the run's status to its store, the terminal and Prometheus.

It waits for no actor, so it keeps reporting what the run is waiting for even when that is stuck.
"""

import asyncio
from collections.abc import Callable, Mapping
from functools import cache

from ray.util.metrics import Gauge

from cluster.context import DriverContext
from rollouts.driver.metrics.scalars import run_scalars, update_scalars

PULSE_INTERVAL_S = 1.0


async def watch(context: DriverContext, kv_shares: Callable[[], Mapping[str, float]]) -> None:
    coordinator, progress = context.coordinator, context.progress

    @cache
    def gauge(name: str) -> Gauge:
        return Gauge(f"rollover_{name.replace('/', '_')}", f"Rollover's {name}", tag_keys=("run",))

    while True:
        coordinator.record_status(progress.activity, kv_shares())
        if coordinator.has_started:
            progress.show(coordinator.status)
            if context.config.is_collecting:
                spec, ledger = coordinator.spec, coordinator.status.ledger
                total = spec.eval.samples * sum(each.tasks or 0 for each in spec.sources)
                progress.count("collecting", ledger.admitted - ledger.pending, total)
            scalars = run_scalars(coordinator.status)
            if coordinator.last_update:
                scalars |= update_scalars(coordinator.last_update)
            for name, value in scalars.items():
                gauge(name).set(value, {"run": context.run_dir.path.name})
        await asyncio.sleep(PULSE_INTERVAL_S)
