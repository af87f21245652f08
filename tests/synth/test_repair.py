"""Code repair and its sandbox, and both real sites. These need Debian packages."""

import asyncio
import json
import os
import socket
from pathlib import Path

import pytest
from msgspec import convert

from rollouts.envs.synthesized.factory import SynthesizedEnvs
from rollouts.sandbox import python
from rollouts.sandbox.python import Session, run_sessions
from rollouts.tasks.bundles import read_bundle
from rollouts.types.synthesized import SynthesizedRow
from rollouts.types.tasks import EnvHistory
from synth.tasks.mutations import mutations
from tests.benchmarks.audit import audit
from tests.sites import DOCS, serve, serve_folder, survey, synthesize

MANUAL = """<h1>textwrap</h1><h2>Shortening</h2>
<pre>>>> shorten("one two three", 12)
'one [...]'
>>> wrap("aa bb cc", 5)
['aa bb', 'cc']</pre><pre>>>> fill("aaa bbb", 3)
'aaa\\nbbb'</pre><pre>>>> wrap("a")
'the page is wrong'</pre>
<h2>Versions</h2><pre>>>> from packaging.version import Version
>>> Version("1.2") &lt; Version("1.10")
True
>>> Version("1.0a1") &lt; Version("1.0")
True
>>> str(Version("1!2.0rc1"))
'1!2.0rc1'
>>> str(Version("1!2.0.post3"))
'1!2.0.post3'</pre>"""
MANUAL += "".join(
    f"<h2>{part}</h2><pre>>>> from packaging.version import Version\n"
    f">>> Version('1.2.3').{part}\n{number}\n>>> Version('4.5.6').{part}\n{number + 3}</pre>"
    for number, part in enumerate(("major", "minor", "micro"), 1)
)


def test_a_slip_changes_one_line_of_a_function():
    source = 'X = 1 + 2\ndef f(a, b=3):\n    return "é" and (a) <= max(b, 1) or not f"{a + 1}"\n'
    assert {n: [e.strip() for e in lines] for n, lines in mutations(source).items()} == {
        3: [
            'return "é" or (a) <= max(b, 1) or not f"{a + 1}"',
            'return "é" and (a) < max(b, 1) or not f"{a + 1}"',
            'return "é" and (a) <= min(b, 1) or not f"{a + 1}"',
            'return "é" and (a) <= max(b, 2) or not f"{a + 1}"',
            'return "é" and (a) <= max(b, 1) and not f"{a + 1}"',
            'return "é" and (a) <= max(b, 1) or f"{a + 1}"',
        ]
    }


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """A row and its bundle for a module of the standard library, and for an installed one."""
    folder = tmp_path_factory.mktemp("repair")
    with serve({"/": MANUAL}) as site:
        asyncio.run(survey(folder / "graph", site.url))
    mix = {"types": {"repair": 1}}  # Few slips are noticed: this seed finds one in each module.
    _, rows = synthesize(folder / "graph", folder / "t.jsonl", 20, mix, seed=2)
    assert audit(folder / "t.jsonl")["solved"] == 1
    return {
        row["clues"][0].partition(":")[0]: (
            convert(row, SynthesizedRow),
            read_bundle(folder / "bundles", row["bundle"]),
        )
        for row in sorted(rows, key=lambda row: len(row["answer"]))
    }


async def play(task, *actions):
    env = SynthesizedEnvs().environment(*task)
    await env.reset(0)
    return [await env.step(action) for action in actions][-1]


@pytest.mark.slow
async def test_only_a_repair_earns_the_reward(tasks):
    row, bundle = task = tasks["textwrap.py"]
    fix = f"replace {row.clues[0].partition(':')[2]} {row.answer}"
    assert "the page is wrong" not in bundle.decode() and ">>> " in row.prompt
    assert (await play(task, fix, "submit")).reward == 1
    for action in ("show 1 5", "replace 8 import os; os._exit(0)", "replace 8 raise SystemExit(0)"):
        step = await play(task, action, "submit")
        assert step.terminated and step.reward == 0
    resumed = SynthesizedEnvs().environment(*task)
    await resumed.resume(EnvHistory(0, ["run print(1)", fix], [], None))
    assert (await resumed.step("submit")).reward == 1


@pytest.mark.slow
@pytest.mark.parametrize("path", ["textwrap.py", "packaging/version.py"])
async def test_the_sandbox_holds_the_faulty_module_and_no_other_copy(tasks, path):
    source = json.loads(tasks[path][1])["module"]["source"]
    assert source != python.installed(path).read_text()
    mark = max(source.split("\n")[:60], key=len).strip()
    search = f"""run ```python
import os
for folder, _, names in os.walk("/"):
    for name in names:
        if name.startswith({Path(path).stem!r}):
            data = open(os.path.join(folder, name), "rb").read()
            if name.endswith(".py") and {mark!r} in data.decode():
                print(data.decode() == {source!r})
            elif name.endswith(".pyc") and data and "__pycache__" in folder:
                print("compiled", folder)
```"""
    lines = (await play(tasks[path], search)).observation.splitlines()
    folder = "packaging" if "/" in path else f"python{python.VERSION}/__pycache__"
    assert [each for each in lines if not each.startswith("compiled")] == ["True"]
    assert not any(folder in each for each in lines)


@pytest.mark.slow
def test_sandboxed_code_reaches_nothing_of_the_host_and_is_held_to_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    (tmp_path / "secret").write_text("1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        wanted = {
            f"socket.create_connection({server.getsockname()})": "ConnectionRefusedError",
            "os.environ['SECRET']": "KeyError",
            f"open({str(tmp_path / 'secret')!r})": "FileNotFoundError",
            f"open({os.__file__!r}, 'a')": "OSError",
            "open('/new', 'w')": "OSError",
            "open('big', 'wb').write(bytes(2**27))": "OSError",
            "os.fork()": "PermissionError",
            "bytearray(2**32)": "MemoryError",
            "while True: pass\n": "KeyboardInterrupt",
            "print('still', 'here')": "still here\n",
        }
        [outputs] = run_sessions([Session(("import os, socket",), tuple(wanted))], ()).outputs
    assert [each.partition(":")[0] for each in outputs] == list(wanted.values())
    monkeypatch.setattr(python, "TIMEOUT_S", 1)
    assert run_sessions([Session((), ("1", "sum(range(10**12))"))], ()).outputs == [["1\n", None]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["postgresql", pytest.param("python", marks=pytest.mark.exhaustive)]
)
def test_a_real_site_gives_tasks_of_every_type_that_stand_an_audit(name, tmp_path):
    with serve_folder(DOCS[name]) as url:
        asyncio.run(survey(tmp_path / "graph", url))
    written, _ = synthesize(tmp_path / "graph", tmp_path / "tasks.jsonl", 750)
    assert len(written.tasks) == (6 if name == "python" else 4) and written.multi_hop > 100
    synthesize(tmp_path / "graph", tmp_path / "more.jsonl", 60, {"types": {"aggregate": 1}})
    for found in map(audit, (tmp_path / "tasks.jsonl", tmp_path / "more.jsonl")):
        assert found["solved"] == 1 and found["answer in the prompt"] == 0
        assert found["one search"] < 0.1 and found["a constant answer"] < 0.02
