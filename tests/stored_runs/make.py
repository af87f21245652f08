"""Makes the run that every later release must open, export and resume: one that was killed.

    python -m tests.stored_runs.make /an/empty/folder

Run it once for each new format. An archive that has been released is never made again.
"""

import subprocess
import sys
import tarfile
from pathlib import Path

from rollouts.store.records import FORMAT
from tests import tiny
from tests.project import Project

SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(folder):
    project = Project(folder, tiny.save_model(folder / "model", **SIZES))
    project.use_chains("SavedChain")
    second = '}, { file = "tasks.jsonl", env = "chain_env.py:Chain" }]'
    project.config.write_text(project.config.read_text().replace("}]", second))
    driver = subprocess.Popen(project.run_command("updates=100", "train.keep_checkpoints=1"))
    project.until(driver, lambda status: status["version"] >= 4)
    driver.kill()
    driver.wait()
    project.output("export", project.run_dir, "--out", folder / "expected.jsonl")
    with tarfile.open(Path(__file__).with_name(f"format-{FORMAT}.tar.xz"), "w:xz") as archive:
        for name in ("run", "run.toml", "chain_env.py", "expected.jsonl"):
            archive.add(folder / name, name, filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
