"""Harbor's task folders, and the images that tasks name."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from rollouts.base.errors import InputError
from rollouts.config.file import load_config
from rollouts.tasks.loading import read_task_files
from rollouts.types.pieces import GradingProblem
from tests.agent.gateway.test_agents import agent
from tests.playing import call, player, playing
from tests.project import ROOT

SOLVE = call(
    "bash", command=(ROOT / "examples/harbor/tasks/count-errors/solution/solve.sh").read_text()
)
PROGRAMS = "bash setpriv cat chmod cp diff env grep head mkdir rm tail"


@pytest.fixture
def task(tmp_path):
    return shutil.copytree(ROOT / "examples/harbor", tmp_path / "harbor") / "tasks/count-errors"


def loaded(task, *settings):
    config = load_config(task.parents[1] / "run.toml", ["sampling.max_turn_tokens=999", *settings])
    return config, json.loads(read_task_files(config)[0][0].row)


async def played(task, replies, *settings):
    config, row = loaded(task, *settings)
    async with playing(config) as p:
        return await p.play(row, replies)


async def test_its_own_solution_earns_1_also_across_a_crash_and_nothing_else_does(task):
    config, row = loaded(task)
    cheat = "cat /tests/* /solution/* > count.txt; mkdir -p /logs/verifier; "
    cheat += "echo 1 > /logs/verifier/reward.txt"
    async with playing(config) as p:
        whole = await p.play(row, [SOLVE, "Done."])
        rest = await p.play(row, ["Done."], whole.added[:3])
        idle, cheating = (
            await p.play(row, ["Done."]),
            await p.play(row, [call("bash", command=cheat), "."]),
        )
    assert [each.result.reward for each in (whole, rest, idle, cheating)] == [1, 1, 0, 0]
    assert "No such file" in idle.pieces[-1].grading.output and "grep" not in json.dumps(row)


@pytest.mark.parametrize(
    ("script", "reward", "problem"),
    [
        ('echo \'{"reward": 0.5, "style": 1}\' > /logs/verifier/reward.json', 0.5, None),
        ("echo $SCORE > /logs/verifier/reward.txt; exit 1", 0.25, None),
        ("echo nan > /logs/verifier/reward.txt", 0, GradingProblem.NO_REWARD_FILE),
        ("sleep 60", 0, GradingProblem.TIMED_OUT),
    ],
)
async def test_the_reward_is_what_the_tests_leave(task, script, reward, problem):
    (task / "tests/test.sh").write_text(f"#!/bin/bash\n{script}\n")
    (task / "task.toml").write_text('[verifier]\ntimeout_sec = 2\nenv.SCORE = "${SCORE:-0.25}"')
    episode = await played(task, ["Done."])
    assert (episode.result.reward, episode.pieces[-1].grading.problem) == (reward, problem)


async def test_a_task_with_no_image_gets_its_files_and_shows_no_canary(task):
    (task / "environment/Dockerfile").unlink()
    (task / "environment/run").write_text("#!/bin/sh\npwd")
    (task / "environment/run").chmod(0o755)
    (task / "instruction.md").write_text("<!-- a canary -->\n\nCount.")
    episode = await played(task, [call("bash", command="./run"), SOLVE, "Done."])
    assert (episode.pieces[0].text, episode.observations[0], episode.result.reward) == (
        "Count.",
        "/app",
        1,
    )


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (
            "environment/Dockerfile",
            "FROM a\nRUN make",
            r"`RUN make`.*\"count-errors\" = .*sandbox.images",
        ),
        (
            "environment/Dockerfile",
            "FROM ubuntu:24.04",
            r"needs the image ubuntu:24.04.*sandbox.images",
        ),
        (
            "environment/Dockerfile",
            "FROM a\nWORKDIR /a\nCOPY ../solution .",
            "outside its environment",
        ),
        ("environment/.dockerignore", "*.key", "a .dockerignore.*sandbox.images"),
        ("task.toml", "[environment]\nworkdir = '/elsewhere'", "`COPY .*sandbox.images"),
        ("environment/docker-compose.yaml", "", "several containers"),
        ("task.toml", "[environment]\ngpus = 1", "needs a GPU"),
        ("task.toml", "[verifier.env]\nKEY = '${KEY}'", "takes KEY from the host"),
        ("task.toml", "[verifier", "count-errors: "),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_way_out(task, file, text, message):
    (task / file).write_text(text)
    with pytest.raises(InputError, match=message):
        loaded(task)


def test_files_are_copied_where_the_dockerfile_says_whatever_the_task_s_workdir(task):
    (task / "environment/a").write_text("")
    (task / "environment/Dockerfile").write_text("FROM a\nWORKDIR /srv/data\nCOPY a /srv/data")
    (task / "task.toml").write_text("[environment]\nworkdir = '/srv'")
    assert [*loaded(task, "sandbox.images={a='host'}")[1]["harbor"]["files"]] == ["data/a"]


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """An OCI archive of a few of this machine's programs, with a repository in /srv/repo."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root, programs = tmp_path / "root", [*map(shutil.which, PROGRAMS.split())]
    libraries = {
        e for e in subprocess.check_output(["ldd", *programs], text=True).split() if e[0] == "/"
    }
    for path in (each for each in (*programs, *libraries) if each[-1] != ":"):
        own = Path("bin", Path(path).name) if path in programs else Path(path[1:])
        (root / own).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / own)
    (root / "srv/repo").mkdir(parents=True)
    (root / "srv/repo/notes").write_text("from the image")
    for command in (
        "umoci init --layout oci",
        "umoci new --image oci:v1",
        "umoci insert --rootless --image oci:v1 root /",
        "umoci config --image oci:v1 --config.workingdir /srv/repo --config.env MOOD=calm",
        "tar cf image.tar -C oci .",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True)
    return tmp_path / "image.tar"


@pytest.mark.slow
async def test_a_built_image_is_the_root_of_a_harbor_task_and_of_a_row(task, archive):
    (task / "environment/Dockerfile").write_text("FROM a\nRUN make")
    (task / "tests/test.sh").write_text(
        "#!/bin/bash\ngrep -c more notes > /logs/verifier/reward.txt"
    )
    look = call(
        "bash", command="echo more >> notes; cat notes; echo $MOOD $PWD /usr/*; echo > /bin/x"
    )
    episode = await played(task, [look, "Done."], f"sandbox.images={{count-errors='{archive}'}}")
    assert episode.observations[0].startswith("from the imagemore\ncalm /srv/repo /usr/*\n")
    assert "Read-only" in episode.observations[0] and episode.result.reward == 1
    async with player(archive.parent, "harnesses=[{tools=['read_file']}]") as p:
        row = {
            "prompt": "?",
            "answer": 1,
            "docker_image": str(archive.with_name("root")),
            "workdir": "/srv/repo",
        }
        read = await p.play(row, [call("read_file", path="/srv/repo/notes"), "1"])
    assert read.observations[0] == "from the image"
    row |= {"test_command": "true"}
    async with agent(archive.parent, "ask('?')", "tasks.0.reward=tests") as p:
        assert "python3, which the sandbox lacks" in (await p.play(row, "a")).result.reason
    archive.with_name("other.tar").write_text("not an archive")
    with pytest.raises(InputError, match="is no OCI image"):
        loaded(task, f"sandbox.images={{count-errors='{archive.with_name('other.tar')}'}}")
