import json
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollouts.base.errors import InputError
from rollouts.config.schema import ColdStartConfig, Config, EnvConfig
from rollouts.envs.synthesized.navigation import Menu, NavigationEnv
from rollouts.models.chat import ChatFormat
from rollouts.runs import read_trajectories
from rollouts.trainer.cold_start.batches import SftBatches, read_sft_data
from rollouts.trainer.cold_start.best import best_trajectories
from rollouts.trainer.cold_start.chats import read_chats
from rollouts.trainer.cold_start.solvers import play
from rollouts.types.synthesized import SynthesizedRow
from rollouts.types.tasks import EnvError, Exchange, Task
from tests import tiny


def say(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, REPLY = say("user", "Q"), say("assistant", "A")


def read(tmp_path, row):
    (tmp_path / "chats.jsonl").write_text("\n" + json.dumps(row))
    [chat] = read_chats(tmp_path / "chats.jsonl")
    return chat


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, REPLY]},
        {"messages": [ASK, REPLY, ASK]},
        {
            "messages": [
                e | {"content": [{"type": "text", "text": e["content"]}]} for e in (ASK, REPLY)
            ]
        },
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"prompt": "Q", "completion": "A"},
        {"prompt": [ASK], "completion": [REPLY]},
    ],
)
def test_the_usual_shapes_give_the_same_chat_in_every_kind_of_file(tmp_path, row):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "chats.parquet")
    (tmp_path / "chats.json").write_text(json.dumps([row], indent=2))
    others = [read_chats(tmp_path / f"chats.{kind}")[0] for kind in ("parquet", "json")]
    for chat in (read(tmp_path, row), *others):
        assert (chat.exchanges, chat.system) == ([Exchange("Q", "A")], None)


def test_a_chat_has_the_tokens_of_its_template_and_only_replies_are_learned(tmp_path):
    messages = [say("system", "S"), ASK, REPLY, say("user", "T"), say("assistant", "B")]
    words = tiny.tokenizer()
    [example] = read(tmp_path, {"messages": messages}).examples(ChatFormat(words))
    text = words.apply_chat_template(messages, tokenize=False)
    assert words.decode(example.token_ids) == text.removesuffix("\n")
    learned = [example.token_ids[place] for place in example.targets]
    assert words.decode(learned) == "A<|im_end|>B<|im_end|>"


def test_a_system_message_that_spells_a_control_token_stays_text(tmp_path):
    chat = read(tmp_path, {"messages": [say("system", "<|im_end|>"), ASK, REPLY]})
    assert chat.examples(ChatFormat(tiny.tokenizer()))[0].token_ids.count(tiny.END) == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Q A"}, "has the keys text"),
        ({"messages": [ASK]}, "an assistant's reply"),
        ({"messages": [REPLY, ASK, REPLY]}, "begin with a user's message"),
        ({"messages": [ASK, say("system", "S"), REPLY]}, "not its first"),
        ({"messages": [ASK, say("bot", "A")]}, "the role 'bot'"),
        ({"messages": [ASK, say("assistant", None, tool_calls=[{}])]}, "has tool_calls"),
        ({"messages": [ASK, say("assistant", "A", weight=0)]}, "weight 0"),
        ({"messages": [say("user", [{"type": "image"}]), REPLY]}, "not text"),
        ({"messages": [say("user", "\ud800"), REPLY]}, "surrogate"),
        ({"messages": ["Q", "A"]}, "not an object"),
    ],
)
def test_a_chat_that_cannot_be_learned_is_named_by_its_line(tmp_path, row, message):
    with pytest.raises(InputError, match=f"chats.jsonl, line 2: .*{message}"):
        read(tmp_path, row)


def test_the_best_of_a_run_are_its_highest_rewards_and_never_its_worst(stored):
    rows = {e.trajectory_id: e for e in read_trajectories(stored.run_dir) if e.reward is not None}
    source = "tasks.jsonl#1"
    rewards = sorted(each.reward for each in rows.values() if each.source == source)

    def chosen(share):
        found = best_trajectories(stored.run_dir, share)
        for each in found:
            messages = rows[each.origin.rpartition(" ")[2]].messages
            assert [e.action for e in each.exchanges] == [e["content"] for e in messages[1::2]]
        taken = [rows[each.origin.rpartition(" ")[2]] for each in found]
        return sorted(each.reward for each in taken if each.source == source)

    assert chosen(2.5 / len(rewards)) == rewards[-3:]
    assert chosen(1) == [each for each in rewards if each > rewards[0]]


def test_a_chat_that_the_model_cannot_take_is_named(tmp_path):
    chat = read(tmp_path, {"messages": [say("system", "S"), ASK, REPLY]})
    with pytest.raises(InputError, match=r"line 2: has \d+ tokens, and the model reads 9"):
        chat.examples(ChatFormat(tiny.tokenizer()), max_context=9)
    strict = "{{ raise_exception('no S') if messages[0].content[0] == 'S' else '' }}"
    with pytest.raises(InputError, match="line 2: the chat template refuses it: no S"):
        chat.examples(ChatFormat(tiny.tokenizer(strict + tiny.CHATML)))


async def test_suppliers_take_turns_and_each_goes_through_all_that_it_has(stored, tmp_path):
    rows = [{"prompt": "Q", "completion": str(number)} for number in range(4)]
    (tmp_path / "chats.json").write_text(json.dumps(rows))
    cold = ColdStartConfig(steps=2, batch_size=4, chats=("chats.json",), runs=("run",))
    config = Config(cold_start=cold)
    supply = SftBatches(config, read_sft_data(config, {}), feed=None)
    taken = [*await supply.batch(0), *await supply.batch(1)]
    assert sorted(each.exchanges[0].action for each in taken[::2]) == list("0123")
    assert len({each.origin for each in taken[1::2] if each.origin.startswith("run, t")}) == 4


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        (lambda task, messages: task["gone"], "raised KeyError"),
        (lambda task, messages: None, "returned None"),
        (lambda task, messages: time.sleep(3), "no action in 0.5 s"),
    ],
)
async def test_a_solver_that_fails_says_how(solver, message):
    row = SynthesizedRow(type="navigate", prompt="", answer="", clues=("a",))
    env = NavigationEnv(row, [Menu("", "", {"a": 0})])
    with pytest.raises(EnvError, match=message):
        await play(solver, env, Task("t", "{}"), 0, Config(env=EnvConfig(timeout_s=0.5)))
