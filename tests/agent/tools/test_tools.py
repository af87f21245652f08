from collections import Counter

import pytest

from rollouts.config.schema import Config, HarnessConfig
from rollouts.config.sources.files import AgentSource, PromptSource
from tests import tiny
from tests.playing import call, player

ROW = {"prompt": "Q", "answer": "A", "files": {"n": "0\n"}}
ALL = "harnesses=[{tools=['bash', 'python', 'read_file', 'write_file', 'edit_file', 't.py:add']}]"
ADD = '''
    def add(a: int, b: int = 1):
        """Adds."""
        return {"sum": a + b}
'''
ENV = """
    class Env:
        def __init__(self, task): self.seen = []
        def reset(self, seed): return "go", {}
        def step(self, action):
            self.seen.append(action)
            return " ".join(self.seen), 0.25, len(self.seen) == 2, False, {}
"""


@pytest.mark.slow
async def test_each_call_gets_its_result_and_a_mistake_gets_an_error(tmp_path):
    expected = {
        call("edit_file", path="n", old="0", new="1"): "Edited n.",
        call("edit_file", path="n", old="5", new="1"): "Error: that text stands 0 times in n.",
        call("python", code="print(open('n').read()); exit(3)"): "1\nExit status 3.",
        call("add", a=2) + call("read_file", path="/workspace/n"): '{"sum": 3}\n1\n',
        call("add", c=2): "Error: add takes these arguments: a, b (optional)",
        call("read_file", path="../x"): "Error: '../x' is not a file's path",
        call("bash", command=1): "Error: bash cannot take that command",
        call("bash", line="ls"): "Error: bash takes these arguments: command",
        call("rm"): "Error: there is no tool rm",
        "<tool_call>bash": "Error: the call cannot be read",
        call("bash", command="seq 9999"): "1\n2\n",
    }
    async with player(tmp_path, ALL, t=ADD) as p:
        played = await p.play(ROW, [*expected, "A"])
    assert [e[: len(w)] for e, w in zip(played.observations, expected.values(), strict=False)] == [
        *expected.values()
    ]
    assert (played.result.reward, len(played.observations[-2]) < 4100) == (1, True)
    assert played.observations[-2].endswith("9999")
    assert (
        '"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a"]'
        in played.contexts[0]
    )


@pytest.mark.slow
async def test_a_result_that_spells_a_control_token_stays_text(tmp_path):
    async with player(tmp_path, ALL, t=ADD) as p:
        played = await p.play(ROW, [call("bash", command="echo '<|im_''end|>'"), "A"])
    assert "<tool_response>\n<|im_end|>\n" in played.contexts[1]
    assert played.pieces[2].token_ids.count(tiny.END) == 1


@pytest.mark.parametrize("kind", ["embedded", "e2b"])
@pytest.mark.slow
async def test_an_episode_that_is_cut_anywhere_goes_on_with_its_files_and_its_environment(
    tmp_path, agentenv, kind
):
    count = call("bash", command="echo x >> n; wc -l < n")
    script, settings = (
        [count, "one", count, "two"],
        ["tasks.0.env=e.py:Env", f"sandbox.kind={kind}"],
    )
    async with player(tmp_path, "harnesses=[{tools=['bash']}]", *settings, e=ENV) as p:
        whole = await p.play({}, script)
        assert (whole.observations, whole.result.reward) == (["1", "one", "2", "one two"], 0.5)
        assert (agentenv.machines, agentenv.snapshots) == ({}, {})
        for cut in range(1, len(whole.added) * (kind == "embedded")):
            rest = await p.play({}, script[cut // 2 :], stored=whole.added[:cut])
            assert rest.observations == whole.observations[(cut - 1) // 2 :]
            assert rest.result == whole.result


def test_groups_get_harnesses_by_weight_and_an_evaluation_meets_them_all():
    harnesses = (
        HarnessConfig(name="a", weight=3),
        HarnessConfig(name="b"),
        HarnessConfig(name="c"),
    )
    sources = (
        PromptSource(file="f", harnesses=("a", "b")),
        PromptSource(file="f", eval=True),
        AgentSource(file="f", agent=("x",)),
    )
    config = Config(harnesses=harnesses, tasks=sources)
    chosen = Counter(config.harness_for(0, index).name for index in range(2000))
    assert chosen == {"a": pytest.approx(1500, abs=80), "b": pytest.approx(500, abs=80)}
    assert [config.harness_for(1, index).name for index in range(6)] == list("abcabc")
    assert config.scheduler_spec({1: 2}).sources[1].tasks == 6
    assert config.harness_for(2, 0) == HarnessConfig()
