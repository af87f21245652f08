"""What every sandbox promises. The microVMs are a stand-in's."""

import pytest

from rollouts.config.schema import SandboxConfig
from rollouts.sandbox.protocol import CommandResult, PathError
from rollouts.sandbox.providers import open_sandboxes

pytestmark = pytest.mark.slow


@pytest.fixture(params=["embedded", "e2b"])
async def opening(request, agentenv):
    opened = []

    def opening(**settings):
        opened.append(open_sandboxes(SandboxConfig(kind=request.param, **settings), "run"))
        return opened[-1]

    yield opening
    for each in opened:
        await each.close()


async def test_a_command_gives_its_status_and_both_outputs_in_order(opening):
    box = await opening().create("a")
    assert await box.run("echo 'é $x'; echo b >&2; cat; exit 3", b"c") == CommandResult(
        3, "é $x\nb\nc"
    )
    assert (await box.run("a\0b")).exit_code == 2


async def test_files_go_in_and_out_as_they_are(opening):
    box, files = await opening().create("a"), {"a b/$(c).txt": b"\0\xff", "-d": b""}
    await box.write(files)
    await box.run("cp 'a b'/* e")
    assert [await box.read(each) for each in (*files, "e")] == [b"\0\xff", b"", b"\0\xff"]


@pytest.mark.parametrize("path", ["../x", "/etc/passwd", "", "a/../../x", "folder", "file/x"])
async def test_a_path_that_names_no_file_of_the_workspace_is_refused(opening, path):
    box = await opening().create("a")
    await box.run("mkdir folder; touch file")
    with pytest.raises(PathError):
        await box.write({path: b""})
    with pytest.raises(PathError):
        await box.read(path)


async def test_a_command_is_ended_at_the_limits_on_time_and_output(opening):
    box = await opening(timeout_s=1.5, output_bytes=10).create("a")
    slow, loud = await box.run("echo so far; sleep 99"), await box.run("yes")
    assert (slow.output, slow.limit) == ("so far\n", "time")
    assert (loud.output, loud.limit) == ("y\n" * 5, "output")


async def test_a_pause_keeps_the_files(opening):
    box = await opening().create("a")
    await box.run("echo 1 > a")
    await box.pause()
    await box.resume()
    assert (await box.run("cat a")).output == "1\n"


async def test_a_fork_starts_alike_and_then_goes_its_own_way(opening):
    box = await opening().create("a")
    await box.run("echo 1 > a")
    fork = await box.fork()
    await fork.write({"hidden": b""})
    await box.run("echo 2 > a")
    assert (await fork.run("cat a")).output == "1\n"
    await fork.destroy()
    assert (await box.run("ls")).output == "a\n"


async def test_another_worker_goes_on_from_the_last_stored_snapshot(opening):
    box, stored = await opening().create("a"), []
    for command in ("mkdir d; echo 1 > d/a; touch gone", "rm gone; ln -s d/a l; chmod +x d/a"):
        await box.run(command)
        snapshot = await box.snapshot()
        stored = [*([] if snapshot.is_whole else stored), snapshot.data]
    await box.run("echo never stored > d/a")
    await box.snapshot()
    again = await opening().create("a", stored)
    assert (await again.run("ls; cat l; test -x d/a")) == CommandResult(0, "d\nl\n1\n")
