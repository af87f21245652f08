import pytest

from cluster.placement import Node, lay_out
from rollouts.config.schema import Config, EngineConfig, TrainConfig
from rollouts.scheduler.config import ScheduleConfig


def plans(*nodes, apart=False, ranks=1, **engine):
    schedule = ScheduleConfig(placement="disaggregated" if apart else "colocated")
    config = Config(
        schedule=schedule, train=TrainConfig(ranks=ranks), engine=EngineConfig(**engine)
    )
    named = [Node(name, *node) for name, node in zip("abcd", nodes, strict=False)]
    return lay_out(config, named, needs_gpus=any(node.gpus for node in named))


def sites(*nodes, **settings):
    """For each node: its engines and its ranks, as threads and then GPUs, and what it reserves."""
    return {
        name: (*([(e.threads, *e.gpus) for e in actors] for actors in plan[:2]), *plan[2:])
        for name, plan in plans(*nodes, **settings).items()
    }


@pytest.mark.parametrize(
    ("node", "settings", "site"),
    [
        ((2, 0), {}, ([(2,)], [(2,)], 2, 0)),
        ((2, 0), {"apart": True}, ([(1,)], [(1,)], 2, 0)),
        ((1, 1), {"apart": True}, ([(1, 0)], [(1, 0)], 1, 1)),
        ((8, 2), {"apart": True}, ([(4, 1)], [(4, 0)], 8, 2)),
        ((8, 2), {}, ([(4, 0), (4, 1)], [(8, 0)], 8, 2)),
        ((8, 2), {"count": 4}, ([(2, 0), (2, 1)] * 2, [(8, 0)], 8, 2)),
        ((384, 8), {"count": 1, "threads": 3}, ([(3, 0)], [(16, 0)], 16, 1)),
    ],
)
def test_threads_and_gpus_follow_the_placement_and_the_config(node, settings, site):
    assert sites(node, **settings) == {"a": site}


def test_each_plans_its_memory_for_those_that_really_share_its_device():
    plan = plans((8, 2), count=3)["a"]
    assert [each.users for each in (*plan.engines, *plan.trainers)] == [
        (2, 1),
        (1, 0),
        *[(2, 1)] * 2,
    ]
    assert [each.takes_turns for each in plan.engines] == [True, False, True]
    on_cpus = [plan.engines[0] for plan in plans((2, 0), (2, 0)).values()]
    assert [(each.users, each.takes_turns) for each in on_cpus] == [((1, 1), True), ((1, 0), False)]


def test_where_there_are_gpus_each_gets_a_model_and_other_nodes_get_none():
    assert sites((4, 0), (16, 2), (16, 2), apart=True) == {
        "b": ([(8, 1)], [(8, 0)], 16, 2),
        "c": ([(8, 0), (8, 1)], [], 16, 2),
    }


def test_running_servers_leave_the_whole_node_to_the_trainer():
    attached = sites((8, 2), (8, 2), kind="vllm", urls=("http://127.0.0.1:8000",))
    assert attached == {"a": ([], [(8, 0)], 8, 1)}


def test_a_server_of_several_gpus_gets_them_on_one_node():
    assert sites((16, 4), (16, 4), (16, 1), kind="vllm", gpus=2, apart=True) == {
        "a": ([(8, 1, 2)], [(8, 0)], 16, 3),
        "b": ([(8, 0, 1), (8, 2, 3)], [], 16, 4),
    }
    assert sites((16, 1), (16, 1), kind="vllm", gpus=2) == {}


def test_servers_of_several_gpus_are_colocated_with_a_rank_on_every_gpu():
    found = plans(*[(64, 8)] * 4, ranks=32, kind="vllm", gpus=2)
    assert len(found) == 4
    for plan in found.values():
        assert [each.gpus for each in plan.engines] == [(0, 1), (2, 3), (4, 5), (6, 7)]
        assert [each.gpus for each in plan.trainers] == [(gpu,) for gpu in range(8)]
        assert {each.memory_fraction for each in plan.engines} == {2 / 3}
        assert {each.users for each in plan.trainers} == {(1, 1)}


def test_a_cluster_that_has_lost_its_gpus_runs_no_model():
    assert lay_out(Config(), [Node("head", 8, 0)], needs_gpus=True) == {}


def test_a_node_that_joins_gets_an_engine_and_disturbs_no_other():
    before, after = plans((4, 0), (2, 0)), plans((4, 0), (2, 0), (8, 0))
    assert after == before | {"c": after["c"]}
    assert sites((4, 0), (2, 0), (8, 0))["c"] == ([(8,)], [], 8, 0)


def test_a_fixed_count_is_spread_over_the_nodes_and_off_a_busy_trainer_s():
    assert [len(each.engines) for each in plans((4, 0), (4, 0), count=3).values()] == [2, 1]
    assert sites((4, 0), (4, 0), apart=True, count=1) == {
        "a": ([], [(4,)], 4, 0),
        "b": ([(4,)], [], 4, 0),
    }


def test_ranks_fill_the_first_nodes_at_one_for_each_core_or_gpu():
    assert sites((2, 0), ranks=2) == {"a": ([(2,)], [(1,), (1,)], 2, 0)}
    assert [len(e.trainers) for e in plans((2, 0), (2, 0), (2, 0), ranks=3).values()] == [2, 1, 0]
    assert sites((2, 0), ranks=3) == {}


def test_no_two_ranks_can_land_on_one_gpu():
    assert sites((8, 2), ranks=2) == {"a": ([(4, 0), (4, 1)], [(4, 0), (4, 1)], 8, 2)}
    assert sites((8, 2), (8, 2), apart=True, ranks=3) == {
        "a": ([], [(4, 0), (4, 1)], 8, 2),
        "b": ([(4, 1)], [(4, 0)], 8, 2),
    }


def test_a_server_leaves_room_for_a_colocated_trainer_of_the_user_s():
    config = Config(train=TrainConfig(kind="own"), engine=EngineConfig(kind="vllm"))
    engines = lay_out(config, [Node("a", 8, 2)], True)["a"].engines
    assert [(each.memory_fraction, each.takes_turns) for each in engines] == [(2 / 3, True)] * 2


@pytest.mark.parametrize(
    ("settings", "sleeping"),
    [
        ({}, [True, False, False]),
        ({"ranks": 2}, [True, True, False]),
        ({"apart": True}, [False, False]),
        ({"gpus": 2}, [False]),
        ({"gpus": 2, "ranks": 2}, [True]),
    ],
)
def test_only_a_server_on_the_trainer_s_gpu_sleeps(settings, sleeping):
    plan = plans((8, 3), kind="vllm", **settings)["a"]
    trained_on = {gpu for each in plan.trainers for gpu in each.gpus}
    assert [each.memory_fraction < 1 for each in plan.engines] == sleeping
    assert [bool(trained_on & {*each.gpus}) for each in plan.engines] == sleeping


@pytest.mark.parametrize("apart", [False, True])
def test_no_two_servers_share_a_gpu(apart):
    for count in (1, 2, 3):
        found = plans((8, 2), (8, 1), kind="sglang", count=count, apart=apart).values()
        assert [e.users.engines for plan in found for e in plan.engines] == [1] * count
    assert sites((8, 2), (8, 1), kind="sglang", count=4, apart=apart) == {}


def test_rollouts_alone_leave_everything_to_the_engines():
    plan = lay_out(Config(train=TrainConfig(kind="none")), [Node("a", 8, 2)], True)["a"]
    assert [(e.threads, e.gpus, e.users) for e in plan.engines] == [
        (4, (0,), (1, 0)),
        (4, (1,), (1, 0)),
    ]
    assert plan[1:] == ((), 8, 2)
