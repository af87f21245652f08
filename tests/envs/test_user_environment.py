import asyncio
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rollouts.envs.user.environment import EnvHosts, UserEnvironment
from rollouts.types.tasks import EnvError, Step

FILE = Path(__file__).with_name("user_envs.py")


def with_envs(scenario, *names, timeout_s=30, isolate=False, **row):
    async def main():
        classes = [name if ":" in name else f"{FILE}:{name}" for name in names]
        hosts = {each: EnvHosts(each, timeout_s, isolate) for each in classes}
        envs = [UserEnvironment(hosts[each], json.dumps(row)) for each in classes]
        try:
            firsts = [(await env.reset(10)).observation for env in envs]
            return firsts, await scenario(*envs)
        finally:
            await asyncio.gather(*(env.close() for env in envs))
            await asyncio.gather(*(each.close() for each in hosts.values()))

    before = psutil.Process().children()
    try:
        return asyncio.run(main())
    finally:
        assert psutil.Process().children() == before


def wait_for(path):
    return f"while not Path({str(path)!r}).exists(): time.sleep(0.01)"


def test_an_async_class_gets_its_row_and_is_closed(tmp_path):
    async def scenario(env):
        step = await env.step("'end'")
        await env.close()
        return step

    result = with_envs(scenario, "Async", prompt="hi", closed=str(tmp_path / "closed"))
    assert result == (["hi"], Step("", 0.5, terminated=True))
    assert (tmp_path / "closed").exists()


def test_a_sync_method_that_blocks_holds_up_no_other_episode(tmp_path):
    async def scenario(*envs):
        blocked = [env.step(wait_for(tmp_path / "go")) for env in envs[1:]]
        return await asyncio.gather(
            *blocked, envs[0].step(f"Path({str(tmp_path / 'go')!r}).touch()")
        )

    assert with_envs(scenario, *["Counter"] * 50)[1] == [Step("11", 1.0)] * 50


@pytest.mark.parametrize(
    ("name", "action", "reason"),
    [
        ("Counter", "1 / 0", r"step raised ZeroDivisionError: .* \(user_envs.py, line \d+\)"),
        ("Counter", "import json; json.loads('{')", r"JSONDecodeError: .* \(user_envs.py, line"),
        ("Counter", "sys.exit(0)", "step raised SystemExit"),
        ("Counter", "raise StopIteration", "step raised StopIteration"),
        ("Counter", "os._exit(0)", "process died during step"),
        ("Counter", "time.sleep(99)", "step took longer than 1 s"),
        ("Async", "while True: pass", "step took longer than 1 s"),
        ("Async", "sys.exit(0)", "step raised SystemExit"),
        ("Counter", "result = ('a', 1, False, {})", "step must return"),
        ("Counter", "result = (3, 1, False, False, {})", "observation as str, not int"),
        ("Counter", "result = ('a', None, True, False, {})", "finite number .* None"),
        ("Counter", "result = ('a', '1', True, False, {})", "finite number"),
        ("Counter", "result = ('a', float('nan'), True, False, {})", "finite number .* nan"),
    ],
)
def test_a_bad_call_fails_its_own_attempt_and_no_other(name, action, reason):
    async def scenario(bad, bystander):
        await bystander.step("pass")
        with pytest.raises(EnvError, match=reason):
            await bad.step(action)
        return await bystander.step("pass")

    assert with_envs(scenario, name, name, timeout_s=1, prompt="")[1].observation == "12"


def test_a_call_in_flight_when_another_kills_the_host_runs_again_alone(tmp_path):
    async def scenario(bad, suspect):
        waiting = asyncio.create_task(suspect.step(wait_for(tmp_path / "go")))
        with pytest.raises(EnvError):
            await bad.step("time.sleep(0.1); os._exit(1)")
        (tmp_path / "go").touch()
        return await waiting, await suspect.step("pass")

    assert with_envs(scenario, "Counter", "Counter")[1] == (Step("11", 1.0), Step("12", 1.0))


async def step_after_a_crash(bad, lost):
    await lost.step("pass")
    with pytest.raises(EnvError):
        await bad.step("os._exit(1)")
    return await lost.step("pass")


def test_a_lost_environment_comes_back_from_its_snapshot_or_says_why_it_cannot():
    firsts, step = with_envs(step_after_a_crash, "Saved", "Saved")
    assert int(step.observation) == int(firsts[1]) + 2
    with pytest.raises(EnvError, match="observation 0 differed"):
        with_envs(step_after_a_crash, "Random", "Random")


def test_an_isolated_environment_whose_process_dies_between_calls_comes_back():
    async def scenario(env):
        host = await env.step("result = (str(os.getpid()), 0, False, False, {})")
        psutil.Process(int(host.observation)).kill()
        while psutil.pid_exists(int(host.observation)):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        return await env.step("pass")

    [first], step = with_envs(scenario, "Saved", isolate=True)
    assert int(step.observation) == int(first) + 2


def test_isolated_environments_have_their_own_globals_and_a_main_thread():
    async def scenario(*envs):
        for env in envs:
            await env.step("import random, signal; random.seed(1); signal.signal(14, print)")
        draw = "import random; result = (str(random.random()), 0, False, False, {})"
        with pytest.raises(EnvError, match="died during step"):
            await envs[0].step("os._exit(1)")
        return {(await env.step(draw)).observation for env in envs[1:]}

    assert len(with_envs(scenario, *["Counter"] * 3, isolate=True)[1]) == 1


PICKLING = """
import os, pickle
{imports}
class State: pass
class Env:
    def __init__(self, task): pass
    def reset(self, seed): return neighbour.NAME, {{}}
    def step(self, action): return exec(action) or neighbour.NAME, 0, False, False, {{}}
    def snapshot(self): return pickle.dumps(State())
    def restore(self, state): pickle.loads(state)
"""


@pytest.mark.parametrize(
    ("file", "imports"),
    [
        ("env.py", "import neighbour"),
        ("json.py", "import neighbour"),
        ("env.py", "from . import neighbour"),
    ],
)
def test_files_of_one_name_keep_their_own_neighbours_and_pickles(tmp_path, file, imports):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_text(PICKLING.format(imports=imports))
        (tmp_path / name / "neighbour.py").write_text(f"NAME = {name!r}")
        if "." in imports:
            (tmp_path / name / "__init__.py").touch()
    classes = [f"{tmp_path / name / file}:Env" for name in "abb"]
    firsts, step = with_envs(lambda _, *rest: step_after_a_crash(*rest), *classes)
    assert (firsts, step.observation) == (["a", "b", "b"], "b")


def test_what_a_hook_started_ends_when_its_worker_and_host_are_killed():
    script = f"""if True:
        import asyncio
        from rollouts.envs.user.environment import EnvHosts, UserEnvironment
        async def main():
            env = UserEnvironment(EnvHosts({f"{FILE}:Counter"!r}, 30), "{{}}")
            await env.reset(0)
            await env.step("import subprocess; subprocess.Popen(['sleep', '60'])")
            await env.step("print(); time.sleep(60)")
        asyncio.run(main())
    """
    with psutil.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as worker:
        worker.stderr.readline()
        [host] = worker.children()
        worker.suspend()
        host.kill()  # as Ray does to a worker's children
        worker.kill()
        # The pipe ends only when `sleep`, which holds it too, has gone.
        assert worker.communicate(timeout=20)[1] == b""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "there is no Python file"),
        ("import nowhere", r"ModuleNotFoundError.*\(env.py, line 1\)"),
        ("def (", "SyntaxError"),
        ("class Other:\n step = 1", "has no class Env. Its environments: Other"),
        ("class Env: pass", r"needs a method __init__\(self, task\)"),
        (PICKLING.replace("self, seed", "self"), r"needs a method reset\(self, seed\)"),
        (PICKLING.replace("def step", "def act"), "needs a method step"),
        (PICKLING.replace("def restore", "def load"), "both snapshot and restore"),
        ("import os; os._exit(1)", "died during importing"),
    ],
    ids=range(9),
)
def test_a_class_that_cannot_work_is_refused_before_the_run(tmp_path, source, message):
    if source:
        (tmp_path / "env.py").write_text(source.format(imports=""))
    with pytest.raises(EnvError, match=message):
        asyncio.run(EnvHosts(f"{tmp_path}/env.py:Env", 10).check())
