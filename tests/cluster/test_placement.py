import pytest

from cluster.placement import Node, NodePlan, Share, lay_out
from rollouts.config.schema import Config, EngineConfig, TrainConfig
from rollouts.scheduler.config import ScheduleConfig


def sites(*nodes, apart=False, ranks=1, **engine):
    schedule = ScheduleConfig(placement="disaggregated" if apart else "colocated")
    config = Config(
        schedule=schedule, train=TrainConfig(ranks=ranks), engine=EngineConfig(**engine)
    )
    named = [Node(name, *node) for name, node in zip("abc", nodes, strict=False)]
    return lay_out(config, named, needs_gpus=any(node.gpus for node in named))


@pytest.mark.parametrize(
    ("node", "settings", "site"),
    [
        ((2, 0), {}, NodePlan((Share(2, 0),), (Share(2, 0),), 2, 0)),
        ((2, 0), {"apart": True}, NodePlan((Share(1, 0),), (Share(1, 0),), 2, 0)),
        ((1, 1), {"apart": True}, NodePlan((Share(1, 0.666),), (Share(1, 0.333),), 1, 1)),
        ((8, 2), {"apart": True}, NodePlan((Share(4, 1),), (Share(4, 1),), 8, 2)),
        ((8, 2), {}, NodePlan((Share(4, 0.666),) * 2, (Share(8, 0.333),), 8, 2)),
        ((8, 2), {"count": 4}, NodePlan((Share(2, 0.4),) * 4, (Share(8, 0.2),), 8, 2)),
        (
            (384, 8),
            {"count": 1, "threads": 3},
            NodePlan((Share(3, 0.666),), (Share(16, 0.333),), 16, 1),
        ),
    ],
)
def test_threads_and_gpus_follow_the_placement_and_the_config(node, settings, site):
    assert sites(node, **settings) == {"a": site}


def test_where_there_are_gpus_each_gets_a_model_and_other_nodes_get_none():
    assert sites((4, 0), (16, 2), (16, 2), apart=True) == {
        "b": NodePlan((Share(8, 1),), (Share(8, 1),), 16, 2),
        "c": NodePlan((Share(8, 1),) * 2, (), 16, 2),
    }


def test_running_servers_leave_the_whole_node_to_the_trainer():
    attached = sites((8, 2), (8, 2), kind="vllm", urls=("http://127.0.0.1:8000",))
    assert attached == {"a": NodePlan((), (Share(8, 1),), 8, 1)}


def test_a_server_of_several_gpus_gets_them_whole_and_on_one_node():
    assert sites((16, 4), (16, 4), (16, 1), kind="vllm", gpus=2) == {
        "a": NodePlan((Share(16, 2),), (Share(16, 1),), 16, 3),
        "b": NodePlan((Share(8, 2),) * 2, (), 16, 4),
    }
    assert sites((16, 2), kind="vllm", gpus=2) == {}


def test_a_cluster_that_has_lost_its_gpus_runs_no_model():
    assert lay_out(Config(), [Node("head", 8, 0)], needs_gpus=True) == {}


def test_a_node_that_joins_gets_an_engine_and_disturbs_no_other():
    before, after = sites((4, 0), (2, 0)), sites((4, 0), (2, 0), (8, 0))
    assert after == before | {"c": NodePlan((Share(8, 0),), (), 8, 0)}


def test_a_fixed_count_is_spread_over_the_nodes_and_off_a_busy_trainer_s():
    assert [len(each.engines) for each in sites((4, 0), (4, 0), count=3).values()] == [2, 1]
    assert sites((4, 0), (4, 0), apart=True, count=1) == {
        "a": NodePlan((), (Share(4, 0),), 4, 0),
        "b": NodePlan((Share(4, 0),), (), 4, 0),
    }


def test_ranks_fill_the_first_nodes_at_one_for_each_core_or_gpu():
    assert sites((2, 0), ranks=2) == {"a": NodePlan((Share(2),), (Share(1),) * 2, 2, 0)}
    assert [len(e.trainers) for e in sites((2, 0), (2, 0), (2, 0), ranks=3).values()] == [2, 1, 0]
    assert sites((2, 0), ranks=3) == {}


def test_no_two_ranks_can_land_on_one_gpu():
    [shared] = sites((8, 2), ranks=2).values()
    assert shared.trainers == (Share(4, 0.333, 0), Share(4, 0.333, 1))
    assert (shared.engines, shared.bundles) == ((Share(4, 0.666, 0), Share(4, 0.666, 1)), 2)
    assert sites((8, 2), (8, 2), apart=True, ranks=3) == {
        "a": NodePlan((), (Share(4, 1),) * 2, 8, 2),
        "b": NodePlan((Share(4, 1),), (Share(4, 1),), 8, 2),
    }


def test_a_server_leaves_room_for_a_colocated_trainer_of_the_user_s():
    config = Config(train=TrainConfig(kind="own"), engine=EngineConfig(kind="vllm"))
    assert lay_out(config, [Node("a", 8, 1)], True)["a"].engines == (Share(8, 0.666, sleeps=True),)


@pytest.mark.parametrize(
    ("settings", "sleeping"),
    [
        ({}, [True, False, False]),
        ({"ranks": 2}, [True, True, False]),
        ({"apart": True}, [False, False]),
        ({"gpus": 2}, [False]),
    ],
)
def test_only_a_server_on_the_trainer_s_gpu_sleeps(settings, sleeping):
    plan = sites((8, 3), kind="vllm", **settings)["a"]
    assert [each.sleeps for each in plan.engines] == sleeping
    if any(sleeping):
        assert plan.bundles == plan.gpus
        assert {e.bundle for e in plan.engines if e.sleeps} == {e.bundle for e in plan.trainers}


@pytest.mark.parametrize("apart", [False, True])
def test_no_two_servers_share_a_gpu(apart):
    for count in (1, 2, 3):
        plans = sites((8, 2), (8, 1), kind="sglang", count=count, apart=apart).values()
        assert plans and all(each.gpus > 0.5 for plan in plans for each in plan.engines)
    assert sites((8, 2), (8, 1), kind="sglang", count=4, apart=apart) == {}


def test_rollouts_alone_leave_everything_to_the_engines():
    config = Config(train=TrainConfig(kind="none"))
    assert lay_out(config, [Node("a", 8, 2)], True) == {"a": NodePlan((Share(4, 1),) * 2, (), 8, 2)}
