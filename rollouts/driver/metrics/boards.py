"""TensorBoard and Weights & Biases. A board that fails is given up, and the run goes on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from secrets import token_hex
from time import time
from typing import Protocol

import msgspec

from rollouts.base.errors import InputError
from rollouts.config.schema import Config, MetricsConfig
from rollouts.driver.metrics.scalars import Scalars
from rollouts.store.run_dir import RunDir


class MetricsLogger(Protocol):
    def write(self, version: int, scalars: Scalars) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Writes event files itself: the usual writers import torch, and fail in another thread."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        file = folder / f"events.out.tfevents.{time():.6f}.{token_hex(4)}"  # read in name order
        self._writer = RecordWriter(file.open("xb"))
        self._add(file_version="brain.Event:2")

    def write(self, version: int, scalars: Scalars) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._add(step=version, summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _add(self, **fields: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time(), **fields).SerializeToString())
        self._writer.flush()


class WeightsAndBiases:
    def __init__(self, config: Config, run_dir: RunDir, run_id: str) -> None:
        import wandb

        self._run = wandb.init(
            project=config.metrics.wandb_project,
            name=run_dir.path.name,
            id=run_id,
            resume="allow",
            dir=run_dir.path,
            # Only tables that hold no address, command or option, as those may carry a key.
            config={
                name: msgspec.to_builtins(getattr(config, name))
                for name in ("seed", "updates", "model", "sampling", "schedule", "kv", "train")
            },
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric("*", step_metric="run/version")

    def write(self, version: int, scalars: Scalars) -> None:
        self._run.log(scalars | {"run/version": version})

    def close(self) -> None:
        self._run.finish()


class MetricsLoggers:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._boards: dict[str, MetricsLogger] = {}

    def open(self, config: Config, run_dir: RunDir, run_id: str) -> None:
        if config.metrics.tensorboard:
            with self._optional("TensorBoard"):
                self._boards["TensorBoard"] = TensorBoard(run_dir.tensorboard)
        if config.metrics.wandb_project:
            with self._optional("Weights & Biases"):
                self._boards["Weights & Biases"] = WeightsAndBiases(config, run_dir, run_id)

    def write(self, version: int, scalars: Scalars) -> None:
        for name, board in list(self._boards.items()):
            with self._optional(name):
                board.write(version, scalars)

    def close(self) -> None:
        for name in list(self._boards):
            with self._optional(name):
                self._boards.pop(name).close()

    @contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # W&B raises errors of many kinds
            self._warn(f"{name} gets no more metrics: {error}")
            with suppress(Exception):
                self._boards.pop(name).close()


def check_metrics(config: MetricsConfig) -> None:
    """Checks the metrics' libraries. Call it before the live display: W&B may ask for a key."""
    if config.prometheus_port and not find_spec("opencensus"):
        raise InputError(
            "metrics.prometheus_port needs Ray's agent. Run `pip install 'ray[default]'`."
        )
    if config.wandb_project:
        if not find_spec("wandb"):
            raise InputError("metrics.wandb_project needs its library. Run `pip install wandb`.")
        import wandb

        try:
            wandb.login()
        except wandb.Error as error:
            advice = "Run `wandb login`, or set WANDB_MODE=offline"
            raise InputError(f"metrics.wandb_project: {error} {advice}.") from error
