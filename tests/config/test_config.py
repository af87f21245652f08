import pytest

from rollouts.base.errors import InputError
from rollouts.config.file import load_config

SOURCE = '[[tasks]]\nfile = "tasks.jsonl"\nenv = "code/env.py:Env"\n'


@pytest.fixture
def load(tmp_path):
    def load(text=SOURCE, *overrides, encoding="utf-8"):
        (tmp_path / "run.toml").write_text(text, encoding=encoding)
        return load_config(tmp_path / "run.toml", overrides)

    return load


def test_paths_are_relative_to_the_config_file(load, tmp_path):
    (tmp_path / "model").mkdir()
    config = load(SOURCE + SOURCE, "model.name=model", encoding="utf-8-sig")
    assert config.model.name == str(tmp_path / "model")
    assert config.tasks[0].file == str(tmp_path / "tasks.jsonl")
    assert config.tasks[0].env == f"{tmp_path}/code/env.py:Env"
    assert [source.name for source in config.tasks] == ["tasks.jsonl", "tasks.jsonl#1"]
    assert load().model.name == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_overrides_take_toml_values_and_bare_words(load):
    config = load(
        SOURCE, "updates=3", "schedule.policy=k3", "tasks.0.weight=2", "kv.host_bytes=1e9"
    )
    assert (config.updates, config.schedule.policy) == (3, "k3")
    assert (config.tasks[0].weight, config.kv.host_bytes) == (2.0, 10**9)


def test_collecting_leaves_out_what_trains_and_allows_any_sampling(load):
    training = ["cold_start={steps=2, chats=['c']}", "teachers=[{domain='d', model='m'}]"]
    config = load(SOURCE, *training, "train.kind=none", "sampling={temperature=0, top_p=0.5}")
    assert (config.updates, config.trainer_ranks) == (0, 0)


def test_every_tau_gets_its_stage(load):
    config = load(SOURCE, "updates=4", "tasks.0.tau=[3, 2, 1]", "effort.budgets=b")
    assert config.effort.stage_updates == 1


def test_ages_default_to_one_another(load):
    assert (load().schedule.overdue_age, load().kv_lifetime) == (4, 4)
    assert load(SOURCE, "schedule.max_staleness=2").kv_lifetime == 2
    assert load(SOURCE, "kv.across_updates=recompute", "kv.max_age=9").kv_lifetime == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "schedule.group_sise=2",
            "unknown key schedule.group_sise. Did you mean schedule.group_size",
        ),
        ("shedule.policy=k3", "Did you mean schedule.policy"),
        ("learning_rate=1", "Did you mean train.learning_rate"),
        ("train.lr=1", "Did you mean train.learning_rate"),
        ("sampling.num_generations=8", "Did you mean schedule.group_size"),
        ("train.optim_bits=1", "optim_bits. Remove it"),
        ("train.zero_stage=1", "zero_stage. Remove it"),
        ("tasks.0.evn=a", "Did you mean tasks.env"),
        ("schedule.policy=fast", "schedule.policy: .*one of: k3, rollover, sync"),
        ("schedule.group_size=0", "schedule.group_size: .*>= 1"),
        ("engine.urls=['http://127.0.0.1:8000']", 'engine.urls is for kind = "vllm" or "sglang"'),
        ("engine={kind='vllm', urls=['127.0.0.1:8000']}", "in the form .http://127.0.0.1:8000"),
        ("engine={kind='vllm', urls=['http://a', 'http://a/v1/']}", "names a server twice"),
        ("engine={kind='vllm', urls=['http://a'], options=['-x']}", "engine.options has no effect"),
        ("engine={kind='vllm', dtype='float32', options=['--dtype=half']}", "is overridden by"),
        ("updates=many", "updates: Expected `int`"),
        ("train.learning_rate=nan", "train.learning_rate"),
        ("env.timeout_s=inf", "env.timeout_s"),
        ("sampling.top_p=0.9", "sampling.top_p is refused"),
        ("sampling.temperature=0", "sampling.temperature is refused .*whole distribution"),
        ("sampling.presence_penalty=1", "sampling.presence_penalty is refused"),
        ("updates=0", "updates: 0 leaves nothing to do"),
        ("cold_start.chats=['c.jsonl']", "chats has no effect without cold_start.steps"),
        ("tasks.0.count=5", r"tasks\[0\].count is for eval"),
        ("tasks.0.held_out=0.2", "held_out is for a source with graph or type"),
        ("tasks=[{graph='g'}, {graph='g', eval=true}]", "Say how many tasks to play"),
        ("tasks=[{graph='g'}, {graph='g', eval=true, count=1, held_out=0.1}]", "same held_out"),
        ("tasks.0.tau=[2, 1]", "tau needs budgets"),
        ("effort.budgets=runs/b", "effort.budgets has no effect"),
        ("tasks.0.solver=s.py", "solver: name a file and a function"),
        ("teachers={domain='a'}", "in double brackets"),
        ("teachers=[{domain='a'}]", "give a model, or the url"),
        ("teachers=[{domain='a', model='m'}]", "no teacher has domain 'tasks.jsonl' and no effort"),
        ("teachers=[{domain='a', model='m'}, {domain='a', model='n'}]", "an earlier one has"),
        (
            "tasks.0.reward=r.py:f",
            "agent or file or harbor or verifiers, and this one has env",
        ),
        ("tasks=[{file='f', reward='maths'}]", "nor one of: exact, number, math, tests"),
        ("tasks=[{file='f', reward='math', reward_weights=[1, 2]}]", "one for each reward"),
        ("tasks=[{file='f', isolate=true}]", "isolate is for a source with env"),
        ("tasks=[{file='f', agent='python a.py'}]", "Give the words of a command"),
        ("tasks=[{gem='g', reward='math'}]", "reward is for a source with agent or file"),
        ("tasks.0.harnesses=['a']", "none is named 'a'"),
        ("harnesses=[{tools=['shell']}]", "nor one of: bash, python"),
        ("harnesses=[{name='a'}, {name='a'}]", "an earlier one has the same name"),
        ("harnesses=[{max_context=9}]", 'needs context = "truncate"'),
        ("sandbox.network=true", 'sandbox.network is for sandbox.kind = "e2b"'),
        (
            "tasks=[{graph='g', mix.types.brows=1}]",
            r"tasks\[0\].mix.types: unknown value 'brows'. Use .*browse",
        ),
        ("tasks.0.difficulty=2", "difficulty is for a source with type"),
        ("tasks=[{type='web', difficulty=6}]", "difficulty: .*<= 5"),
        ("tasks=[{type='web', forms=['css']}]", "no form 'css'. Use svg, page, webgl"),
        ("tasks=[{type='kernel', graph='g'}]", "take nothing from a graph"),
        ("tasks=[{type='web', eval=true}, {type='web'}]", "Say how many tasks"),
        ("tasks=[{file='t', reward='judge'}]", "needs judge.url and judge.model"),
        ("tasks=[{file='t', reward=['judge', 'math']}]", "stands alone"),
        ("tasks=[{file='t', reward='judge', sigma=2}]", "sigma needs budgets"),
        ("model=gpt2", "model: Expected a table"),
        ("tasks=[]", "has no tasks"),
        ("tasks.0.graph=g", r"tasks\[0\]: has both env and graph"),
        ("tasks.0.env=env.py", r"tasks\[0\].env: name a file and a class"),
        ("tasks.3.weight=1", "tasks.3 is not a table"),
        ("cold_start.steps=2", "needs a .* graph"),
        ("tasks.0.eval=true", "evaluation only"),
        ("schedule.ranking=rank.py", "schedule.ranking: name a file and a function"),
        ("updates", "write it as key.path=value"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(load, override, message):
    with pytest.raises(InputError, match=message):
        load(SOURCE, override)


def test_broken_toml_is_named_by_file_and_line(load):
    with pytest.raises(InputError, match=r"run.toml: .*line 2.*updates = = 1"):
        load("seed = 0\nupdates = = 1")
