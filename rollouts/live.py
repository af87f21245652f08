"""Runs Rollover from a trainer of your own. This module is public, and imports no Ray.

The run's driver is a child process, so sampling goes on while the trainer works, and Ray stays out
of the trainer's process. A batch counts as trained once its weights are published, and not before:
after any crash, it is the first to be handed out again.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from rollouts.base.errors import InputError, RunError
from rollouts.driver.trainer_link import Failure, Link, Offer, RunStanding, Saved
from rollouts.store.run_dir import RunDir
from rollouts.types.trajectory import Batch, Trajectory

if TYPE_CHECKING:
    from rollouts.models.untrained import UntrainedParts

__all__ = ["Batch", "Checkpoint", "InputError", "LiveRun", "RunError", "Trajectory"]


class Checkpoint(NamedTuple):
    version: int
    weights: Path
    """A model folder in the transformers format."""
    state: Path
    """A folder for the rest of the trainer's state, such as its optimizer. Version 0 has none."""


class LiveRun:
    """Entering it starts the run, or resumes the one in `run_dir`. Leaving it stops the run.

    Bad input raises `InputError`, and any other failure `RunError`.
    """

    checkpoint: Checkpoint
    """The newest committed checkpoint."""

    def __init__(
        self,
        config: str | PathLike[str],
        run_dir: str | PathLike[str],
        *,
        overrides: Sequence[str] = (),
        address: str | None = None,
    ) -> None:
        """`overrides` and `address` mean the same as the flags `--set` and `--address`."""
        self._config, self._run_dir = Path(config).absolute(), RunDir(Path(run_dir).resolve())
        self._options = [f"--set={each}" for each in (*overrides, "train.kind=own")]
        self._options += [f"--address={address}"] if address else []
        self._offer: Offer | None = None
        self._untrained: UntrainedParts | None = None

    def __enter__(self) -> Self:
        folder = self._run_dir.path
        resumes = self._run_dir.resting_journal.exists()
        argv = ["resume", folder] if resumes else ["run", self._config, "--run-dir", folder]
        ours, theirs = socket.socketpair()
        with theirs:
            argv += [*self._options, f"--trainer-link={theirs.fileno()}"]
            self._driver = subprocess.Popen(
                [sys.executable, "-P", "-m", "launch", *map(str, argv)],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"TTY_COMPATIBLE": "0"},  # plain lines, as the trainer prints too
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that Ctrl-C stops it only once, through this process
            )
        self._link = Link(ours)
        try:
            self._await_commit()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._link.close()
        self._driver.wait()

    def batches(self) -> Iterator[Batch]:
        """Yields each batch as soon as it is ready, until the run has reached `updates`."""
        while True:
            if self._offer:
                raise InputError("publish the weights of a batch before asking for the next.")
            if (offer := self._receive()) is None:
                return
            self._offer = offer
            yield offer.batch

    @contextmanager
    def publishing(self) -> Iterator[Checkpoint]:
        """Yields empty folders to save into. When the block ends, they are the next version."""
        if not (offer := self._offer):
            raise InputError("each version follows a batch. Take one from batches() first.")
        new = Checkpoint(offer.batch.version + 1, Path(offer.weights), Path(offer.state))
        try:
            yield new
        finally:
            if not new.state.exists():  # the driver failed and removed it: wait for its error
                self._await_commit()
        self._check_and_complete(new.weights)
        self._link.send(Saved())
        self._await_commit()
        self._offer = None

    def _check_and_complete(self, weights: Path) -> None:
        """Rejects weights that no engine could load: once committed, they would end the run.

        Adds the parts of the model that the trainer did not load, such as a vision tower.
        """
        if not ((weights / "config.json").is_file() and any(weights.glob("*.safetensors"))):
            raise InputError(
                "the new weights are missing. Call model.save_pretrained(new.weights)."
            )
        if self._untrained is None:
            from rollouts.models.loading import HOST, check_successor, load_model
            from rollouts.models.untrained import read_untrained

            check_successor(weights, self.checkpoint.weights)
            first = self._run_dir.checkpoint(0)
            self._untrained = read_untrained(load_model(first, HOST, "auto"), first)
        self._untrained.add_to(weights)

    def _await_commit(self) -> None:
        if not isinstance(standing := self._receive(), RunStanding):
            raise RunError("the run's driver has ended before its time.")
        version, run_dir = standing.version, self._run_dir
        self.checkpoint = Checkpoint(
            version, run_dir.checkpoint(version), run_dir.optimizer(version)
        )

    def _receive(self) -> Any:
        message = self._link.receive()
        if isinstance(message, Failure):
            self._driver.wait()
            raise (InputError if message.is_bad_input else RunError)(message.message)
        if message is None and (code := self._driver.wait()):
            raise RunError(f"the run's driver ended with status {code}. Start again to resume.")
        return message
