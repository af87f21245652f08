"""What starts servers and outside agents."""

import subprocess

from rollouts.base.tether import search_path, tethered


def test_a_command_and_its_children_end_once_its_input_is_closed():
    command = tethered("test", "/bin/sh", "-c", "sleep 600 & echo up; wait")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == b"up\n"
        process.communicate(timeout=30)  # which waits for every holder of its output
    assert process.returncode == -9


def test_only_an_interpreter_s_own_folder_is_put_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    assert search_path("/opt/vllm/bin/python") == "/opt/vllm/bin:/usr/bin"
    assert search_path("python3") == "/usr/bin"
