"""The templates here are written for these tests, each in the manner of a family of models."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollouts.agent.tools.format import ToolFormat
from rollouts.config.schema import HarnessConfig
from rollouts.models.call_formats import SAMPLES, MalformedCallError, learn_format
from rollouts.models.chat import ChatFormat
from rollouts.types.messages import Call, Message
from tests import tiny
from tests.playing import call, player

NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
PAIRS = "{%% for k, v in c.function.arguments.items() %%}%s{{ k }}%s{{ v }}%s{%% endfor %%}"
CALLS = {
    "qwen": ("", f'<tool_call>\n{{"name": "{NAME}", "arguments": {JSON}}}\n</tool_call>', ""),
    "llama": ("", f'{{"name": "{NAME}", "parameters": {JSON}}}', ""),
    "mistral": ("", f"[TOOL_CALLS]{NAME}[ARGS]{JSON}", ""),
    "a list": (
        "[TOOL_CALLS][",
        f'{{"name": "{NAME}", "arguments": {JSON}}}{{{{ ", " if not loop.last }}}}',
        "]",
    ),
    "kimi": ("<|calls|>", f"<|call|>{{{{ c.id }}}}<|arguments|>{JSON}<|done|>", "<|all done|>"),
    "glm": (
        "<think></think>",
        f"<tool_call>{NAME}{PAIRS % (' <k>', '</k> <v>', '</v>')} </tool_call>",
        "",
    ),
    "minimax": (
        "<calls>",
        f'<invoke name="{NAME}">' + PAIRS % ('<p name="', '">', "</p>") + "</invoke>",
        "</calls>",
    ),
}
TOOLS = [{"function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}}]


def template(family):
    before, each, after = CALLS[family]
    calls = f"{before}{{% for c in m.tool_calls %}}{each}{{% endfor %}}{after}"
    head = "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
    return head + tiny.CHATML.replace(
        "{{ m.content }}", f"{{{{ m.content }}}}{{% if m.tool_calls %}}{calls}{{% endif %}}"
    )


@pytest.mark.parametrize("family", CALLS)
def test_calls_are_read_as_the_model_s_own_template_writes_them(family):
    chat = ChatFormat(tiny.tokenizer(template(family)))
    calls = (Call.of("f", {"s": " 1 {\n}", "n": 2}), Call.of("g.h", {}))
    text = chat.render([Message("user", "?"), Message("assistant", "Well.", calls)])
    written = chat.until_end(text.partition("assistant\n")[2]).replace("<think></think>", "")
    tool_format = ToolFormat(HarnessConfig(), chat)
    assert tool_format.format.read(written, TOOLS) == ("Well.", calls)
    assert tool_format.format.read('Just {"name": 1}.') == ('Just {"name": 1}.', ())
    assert tool_format.format.read(tool_format.example)[1][0].name == "tool_name"


@pytest.mark.parametrize("family", CALLS)
@pytest.mark.slow
async def test_an_episode_s_tokens_are_the_template_s_own_rendering(tmp_path, family):
    async with player(tmp_path, "harnesses=[{tools=['bash']}]", template=template(family)) as p:
        calls, tools = (
            (Call.of("bash", {"command": "echo hi"}),),
            [e.schema for e in (await p.factory.harness_tools["harness 0"].offered()).values()],
        )
        said = [Message("user", "Q"), Message("assistant", "", calls), Message("tool", "hi")]
        whole = p.chat.render(said, tools)
        turn = p.chat.until_end(whole.partition("assistant\n")[2])
        played = await p.play({"prompt": "Q", "answer": "A"}, [turn, "A"])
    assert (played.contexts[1], played.result.reward) == (whole, 1)


@given(
    st.dictionaries(st.sampled_from("abc"), st.text('x<>\n"{} é')), st.sampled_from(list(SAMPLES))
)
def test_what_a_format_writes_it_reads_back(arguments, name):
    form, made = learn_format(SAMPLES[name]), Call.of("f", arguments)
    assert form.read(form.write(made) * 2) == ("", (made, made))


def test_a_call_within_reasoning_is_not_made_and_a_broken_one_is_noticed():
    form = learn_format(SAMPLES["json"])
    assert form.read(f"<think>{call('f')}</think>A")[1] == ()
    assert form.read(f"<think>{call('f')}")[1] == form.read(f"{call('f')}</think>A")[1] == ()
    assert form.read(call("f", a="</think><tool_call>"))[1] == (
        Call.of("f", {"a": "</think><tool_call>"}),
    )
    for text in (
        call("f") + call("g").replace("arguments", "args"),
        call("f", a=json.loads("[" * 200 + "]" * 200)),
        call("f", a="b")[:-18],
        "<tool_call>f()",
        '<tool_call>{"name": "f", "arguments": 1}',
    ):
        with pytest.raises(MalformedCallError):
            form.read(text)


@pytest.mark.parametrize(
    ("style", "shown"),
    [
        ("json", json.dumps({"name": "read_file"})[:-1]),
        ("python", "def read_file(path: str):"),
        ("markdown", "- path (string)"),
    ],
)
async def test_a_harness_composes_one_system_prompt(tmp_path, style, shown):
    harness = "harnesses=[{system='Ours', tools=['read_file'], call_format='xml'}]"
    styled = f"harnesses.0.schema_style={style}"
    async with player(tmp_path, harness, styled, template=template("qwen")) as p:
        [context] = (await p.play({"prompt": "Q", "system": "Its", "answer": "A"}, ["A"])).contexts
    assert context.startswith("<|im_start|>system\nOurs\n\nIts\n\nYou have these tools")
    assert shown in context
    assert "<function=tool_name>" in context


async def test_a_template_gets_its_options_and_may_have_no_system_role(tmp_path):
    strict = "{{ raise_exception('no') if messages[0].role == 'system' }}{{ mood }}" + tiny.CHATML
    async with player(
        tmp_path, "harnesses=[{system='S', template_options.mood='calm'}]", template=strict
    ) as p:
        [context] = (await p.play({"prompt": "Q", "answer": "A"}, ["A"])).contexts
    assert context.startswith("calm<|im_start|>user\nS\n\nQ")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "number"}, 3.1),
        ({"anyOf": [{"type": "number"}, {"type": "null"}]}, 3.1),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3.10"),
        ({"$ref": "#/a"}, "3.10"),
        ({"enum": ["3.10"]}, "3.10"),
        ({"type": 1, "anyOf": 2}, 3.1),
    ],
)
def test_text_between_tags_stays_text_unless_its_schema_rules_that_out(schema, value):
    form, tools = (
        learn_format(SAMPLES["xml"]),
        [{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}],
    )
    assert form.read(form.write(Call.of("f", {"a": "3.10"})), tools)[1] == (
        Call.of("f", {"a": value}),
    )


@pytest.mark.slow
async def test_two_calls_are_answered_where_the_template_would_show_only_one(tmp_path):
    one = "{% for m in messages if (m.tool_calls or [])[1:] %}{{ raise_exception('') }}{% endfor %}"
    async with player(
        tmp_path, "harnesses=[{tools=['bash']}]", template=one + template("qwen")
    ) as p:
        played = await p.play(
            {"prompt": "Q", "answer": "A"}, [call("bash", command="echo hi") * 2, "A"]
        )
    assert (played.contexts[1].count("tool\nhi"), played.result.reward) == (2, 1)
