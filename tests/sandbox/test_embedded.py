import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rollouts.config.schema import SandboxConfig
from rollouts.sandbox import bubblewrap
from rollouts.sandbox.embedded import EmbeddedSandboxes
from rollouts.sandbox.protocol import PathError, SandboxError
from tests.project import ROOT

pytestmark = pytest.mark.slow

LISTING = "find . -type d -printf '%p %m\\n' -o -printf '%p %y %m %l %s\\n' | sort"


@pytest.fixture
async def create():
    opened = []

    async def create(snapshots=(), **settings):
        opened.append(EmbeddedSandboxes(SandboxConfig(**settings)))
        return await opened[-1].create("a", snapshots)

    yield create
    for each in opened:
        await each.close()


def sleepers(seconds):
    return [e for e in psutil.process_iter(["cmdline"]) if e.info["cmdline"] == ["sleep", seconds]]


async def test_the_experts_solutions_are_hidden_where_we_are_installed(create):
    box = await create(mounts=(str(ROOT),))  # as site-packages is
    found = await box.run(f"cd {ROOT}; ls launch.py; find synth rollouts -type f")
    assert found.output == "launch.py\n"


async def test_nothing_of_the_host_is_seen_or_changed(create, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    (tmp_path / "secret").write_text("hunter2")
    box = await create()
    seen = await box.run(f"env; cat /proc/*/environ {tmp_path}/secret /etc/shadow {ROOT}/launch.py")
    assert "hunter2" not in seen.output
    assert seen.output.count("No such file") == 3
    for path in ("/x", "/usr/bin/x", "/dev/x", f"{sys.prefix}/lib/x"):
        assert (await box.run(f"touch {path}")).exit_code


async def test_it_has_no_network_no_capabilities_and_no_way_to_gain_them(create):
    box = await create()
    with socket.create_server(("127.0.0.1", 0)) as ours:
        knock = await box.run(f"echo > /dev/tcp/127.0.0.1/{ours.getsockname()[1]}")
    assert "refused" in knock.output
    capabilities = await box.run("grep ^Cap /proc/self/status | cut -f2 | sort -u")
    assert capabilities.output == "0" * 16 + "\n"
    assert (await box.run("unshare -Ur true")).exit_code


async def test_python_has_its_packages_threads_and_children(create):
    code = "import msgspec, multiprocessing as m; print(m.Pool(2).map(abs, [-1]))"
    assert (await (await create()).run("python -", code.encode())).output == "[1]\n"


async def test_the_standard_streams_open_by_name(create):
    assert (await (await create()).run("tee /dev/stderr < /dev/stdin", b"a")).output == "aa"


async def test_processes_are_limited_and_none_outlives_its_command(create):
    box = await create(processes=8)
    code = "import subprocess as s\nfor n in range(99): s.Popen(['sleep', '731']); print(n)"
    outcome = await box.run("python -u -", code.encode())
    assert "BlockingIOError" in outcome.output
    assert 3 < sum(map(str.isdigit, outcome.output.split("\n"))) < 8
    assert not sleepers("731")


async def test_memory_is_limited_in_one_process_and_in_their_sum(create):
    box = await create(memory_bytes=100_000_000, timeout_s=30)
    assert "MemoryError" in (await box.run("python -c 'b\"x\" * 200_000_000'")).output
    hog = "python -c 'import time; x = b\"x\" * 50_000_000; time.sleep(99)' &"
    assert (await box.run(f"{hog} {hog} {hog} wait")).limit == "memory"


@pytest.mark.parametrize(
    "command",
    [
        "cat /dev/zero > big",
        "for ((n = 0; ; n++)); do head -c 50000 /dev/zero > f$n; done",
        "for ((n = 0; ; n++)); do : > f$n; done",
        "mkdir d; head -c 600000 /dev/zero | tee d/a > d/b; chmod 0 d",
        "for n in $(seq 90); do mkdir " + "d" * 99 + "; cd " + "d" * 99 + "; done",
    ],
    ids=["one file", "many files", "empty files", "a closed folder", "depth"],
)
async def test_the_disk_is_limited_and_earlier_work_is_kept(create, command):
    box = await create(disk_bytes=1_000_000)
    await box.write({"mine": b"kept"})
    await asyncio.sleep(0.05)
    assert (await box.run(command)).limit == "disk"
    snapshot = await box.snapshot()
    assert len(snapshot.data) < 1_000_000
    assert await (await create([snapshot.data])).read("mine") == b"kept"


async def test_no_link_is_followed_out_of_the_workspace(create, tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    box = await create()
    await box.run(f"ln -s {tmp_path} folder; ln -s {tmp_path}/secret file; mkfifo pipe")
    snapshot = await box.snapshot()
    assert b"hunter2" not in snapshot.data
    for each in (await box.fork(), await create([snapshot.data]), box):
        for path in ("file", "folder/secret", "pipe"):
            with pytest.raises(PathError):
                await each.read(path)
        with pytest.raises(PathError, match="link"):
            await each.write({"folder/new": b""})
        await each.write({"file": b"replaced"})
        await each.destroy()
    assert {e.name: e.read_text() for e in tmp_path.iterdir()} == {"secret": "hunter2"}


async def test_a_chain_of_snapshots_gives_the_same_tree_at_every_step(create):
    box, chain = await create(), []
    for command in (
        "mkdir -p a/b empty; echo 1 > a/b/c; echo 2 > $'\\xff'; ln a/b/c hard",
        "cp -p hard /tmp/t; echo 3 > hard; touch -r /tmp/t hard",
        "rm -r a; echo now a file > a; rmdir empty; ln -s a empty",
        "rm a; mkdir a; echo 4 > a/b; chmod 0 a/b a",
    ):
        await box.run(command)
        chain.append((await box.snapshot()).data)
        showing = f"{LISTING}; grep -r . | sort; stat -c %y hard"
        box, before = await create(chain), await box.run(showing)
        assert await box.run(showing) == before


async def test_a_snapshot_holds_only_what_changed_until_the_chain_is_long(create):
    box = await create()
    await box.write({f"f{n}": os.urandom(1000) for n in range(100)})
    sizes = []
    for _ in range(6):
        snapshot = await box.snapshot()
        sizes.append((snapshot.is_whole, len(snapshot.data) // 10_000))
        await box.write({"f0": os.urandom(100_000)})
    assert sizes == [(True, 10), *[(False, 10)] * 4, (True, 20)]


async def test_a_killed_worker_s_commands_die_and_the_next_one_removes_its_files(create):
    program = """if True:
        import asyncio
        from rollouts.config.schema import SandboxConfig
        from rollouts.sandbox.embedded import EmbeddedSandboxes
        async def main():
            box = await EmbeddedSandboxes(SandboxConfig()).create("a")
            print(box._tree.root, flush=True)
            await box.run("setsid sleep 732 & sleep 732")
        asyncio.run(main())
    """
    other = await create()
    await other.write({"a": b"kept"})
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=ROOT
    ) as worker:
        folder = Path(worker.stdout.readline().decode().strip())
        while len(sleepers("732")) < 2:
            await asyncio.sleep(0.05)
        worker.kill()
    async with asyncio.timeout(20):
        while sleepers("732"):
            await asyncio.sleep(0.05)
    assert folder.exists()
    await create()
    assert (folder.exists(), await other.read("a")) == (False, b"kept")


async def test_without_bubblewrap_nothing_runs(create, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr(bubblewrap, "sandbox_problem", bubblewrap.sandbox_problem.__wrapped__)
    with pytest.raises(SandboxError, match="apt install bubblewrap"):
        await create()


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests have already run as another user")
def test_all_of_this_holds_for_a_user_who_is_not_root():
    """In a view of the machine in which that user can reach the checkout and Python."""
    options = ["--bind", "/", "/", "--dev-bind", "/dev", "/dev", "--cap-add", "ALL"]
    reached = {ROOT, Path(sys.prefix), Path(sys.base_prefix)}
    closed = {e for path in reached for e in (path, *path.parents) if not e.stat().st_mode & 1}
    for folder in sorted(closed):
        options += ["--tmpfs", folder]
        for each in folder.iterdir():
            if folder in reached or any(path.is_relative_to(each) for path in reached):
                options += ["--ro-bind", each, each]
    as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--inh-caps=-all"]
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", __file__]
    command = [*(["bwrap", *options] if closed else []), *as_nobody, *tests]
    environment = {"PATH": os.environ["PATH"], "HYPOTHESIS_STORAGE_DIRECTORY": "/dev/null"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
