"""A run whose checkpoints go badly: CONFIG RUN_DIR ADDRESS [dies]

Its first after version 0 lasts until version 11. With `dies`, the trainer dies over the last one.
"""

import asyncio
import os
import sys
from pathlib import Path

from cluster import checkpointing
from cluster.actors.trainer import TrainerActor
from cluster.context import ActorClasses
from cluster.run import Runner
from rollouts.config.file import load_config
from rollouts.driver.preparation import prepare_start
from rollouts.store.claims import claim_new


class SlowDisk(TrainerActor):
    updates = 0

    async def update(self, *arguments):
        self.updates += 1
        return await super().update(*arguments)

    async def write(self, *folders):
        while 0 < self.updates < 11:
            await asyncio.sleep(0.01)
        await super().write(*folders)
        return 1000.0 * bool(self.updates)


class Mortal(SlowDisk):
    async def write(self, *folders):
        if self.updates:
            os._exit(1)
        return await TrainerActor.write(self, *folders)


if __name__ == "__main__":
    checkpointing.CHECKPOINT_SHARE = 1
    file, dies = Path(sys.argv[1]), bool(sys.argv[4:])
    settings = ["updates=2", "train.checkpoint_every=9"] if dies else ["updates=12"]
    config = load_config(file, [*settings, "train.keep_checkpoints=9"])
    with claim_new(Path(sys.argv[2])) as run_dir:
        prepared = prepare_start(run_dir, config, file.parent)
        Runner(
            run_dir, prepared, sys.argv[3], cast=ActorClasses(trainer=Mortal if dies else SlowDisk)
        ).run()
