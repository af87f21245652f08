"""Routing replay, from an engine's routers to the trainer's."""

import asyncio
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from rollouts.base.errors import InputError
from rollouts.config.schema import EngineConfig
from rollouts.inference.servers.api import ROUTING_FLAG
from rollouts.models.routing import RoutingShape
from rollouts.store.batch import SegmentTokens
from rollouts.trainer.trainer import Trainer
from rollouts.types.examples import Example, joined_routing
from rollouts.types.pieces import Prompted, Sampled
from tests import tiny
from tests.gpu_stand_ins import as_on_a_gpu  # noqa: F401
from tests.inference.bench import Bench
from tests.inference.calling import calling
from tests.inference.streams import text
from tests.trainer.test_algorithms import flat_gradient, gradient_of
from tests.trainer.test_trainer import DEVICE, exact

REPLAY = {"replay_routing": True}
SHAPE = RoutingShape(layers=2, top_k=2, experts=4)
GROUPED = {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 2}
GROUPED |= {"n_group": 2, "topk_group": 1, "moe_intermediate_size": 16}


def examples_of(streams):
    return [
        Example(
            token_ids=streams.context[name],
            targets=[*sampled],
            logprobs=[logprob for _, logprob in sampled.values()],
            advantage=1.0,
            routing=joined_routing([streams.routing[name].get(each) for each in sampled]),
        )
        for name, sampled in streams.sampled.items()
    ]


def metrics_of(folder, examples):
    return Trainer(folder, exact(), 1.0, DEVICE).update(examples, 1)


def sampled_by(bench, tokens=9):
    for turn in range(2):
        for stream in "abc":
            bench.ask(stream, text(12, turn), tokens)
        bench.run()
    return examples_of(bench)


@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3_moe", {}), ("deepseek_v3", GROUPED), ("kimi_linear", {})]
)
def test_on_the_same_weights_the_trainer_would_have_chosen_what_the_engine_reports(
    family, changes, tmp_path
):
    folder = tiny.save_model(tmp_path, family, **changes)
    metrics = metrics_of(folder, sampled_by(Bench(folder, train=REPLAY).run_ahead()))
    assert (metrics.replayed_share, metrics.rerouted_share) == (1, 0)
    assert metrics.logprob_gap.largest < 1e-3 and metrics.expert_load >= 1


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_a_gpu")
def test_compiled_layers_and_graphs_report_the_same(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_moe", num_key_value_heads=1, num_attention_heads=2)
    bench = Bench(folder, max_batch=4, train=REPLAY)
    assert "compiled layers" in bench.engine.facts.where
    metrics = metrics_of(folder, sampled_by(bench, 2))
    assert (metrics.replayed_share, metrics.rerouted_share) == (1, 0)


def routed_at_random():
    """Siblings with the same first tokens, of which two are routed alike there, and one unknown."""
    prompt, examples = text(300), []
    for number, seed in enumerate([0, 0, 1, None]):
        rng = np.random.default_rng(seed or 0)
        routing = SHAPE.encode(np.array([rng.permutation(4)[:2] for _ in range(2 * 8)]))
        examples.append(
            Example(
                token_ids=prompt + text(4, 9) + text(4, number),
                targets=range(300, 308),
                logprobs=[-5.0] * 8,
                advantage=number - 1.5,
                routing=b"" if seed is None else joined_routing([*routing[:5], None, *routing[6:]]),
            )
        )
    return examples


def plain_loss(model, example):
    """Each router's own weights, for the experts that the example names."""
    rows = np.frombuffer(example.routing, np.uint8).reshape(-1, 2, 2)
    known = {at - 1: row for at, row in zip(example.targets, rows, strict=False) if row.max() < 4}

    def reroute(layer, logits, chosen):
        chosen = chosen.clone()
        for place, row in known.items():
            chosen[place] = torch.tensor(row[layer])
        return logits, logits.softmax(-1).gather(1, chosen), chosen

    with ExitStack() as hooks:
        for n, layer in enumerate(model.model.layers):
            hook = layer.mlp.gate.register_forward_hook
            hooks.enter_context(hook(lambda _, __, out, n=n: reroute(n, out[0], out[2])))
        logprobs = tiny.plain_logprobs(model, example.token_ids)[example.targets]
    return -(logprobs + 5).exp().sum() * example.advantage / 40


@pytest.mark.parametrize(("tokens", "recomputes"), [(1, False), (308, True), (2048, False)])
def test_the_gradient_is_that_of_the_stored_experts_however_the_batch_is_cut(
    tokens, recomputes, tmp_path
):
    model, batch = tiny.load(tiny.save_model(tmp_path, "qwen3_moe")), routed_at_random()
    expected = flat_gradient(sum(plain_loss(model, each) for each in batch), model)
    config = exact(ratio_min=0, ratio_max=1e9, max_grad_norm=1e9, micro_batch_tokens=tokens)
    config = replace(config, activation_checkpointing=recomputes)
    found, metrics = gradient_of(Trainer(tmp_path, config, 1.0, DEVICE), batch)
    assert (found - expected).norm() < 1e-3 * expected.norm()
    assert metrics.replayed_share == 21 / 32 and metrics.rerouted_share > 0.5
    unrouted = [replace(each, routing=b"") for each in batch]
    found, metrics = gradient_of(Trainer(tmp_path, config, 1.0, DEVICE), unrouted)
    assert (found - expected).norm() > 0.1 * expected.norm()
    assert metrics.replayed_share is None and metrics.expert_load >= 1


def test_a_dense_model_is_refused_and_reports_no_load(tmp_path):
    with pytest.raises(InputError, match="replay_routing: this model has no experts"):
        Bench(folder := tiny.save_model(tmp_path), train=REPLAY)
    assert metrics_of(folder, sampled_by(Bench(folder))).expert_load is None


def test_routing_that_comes_late_goes_to_the_tokens_before_it():
    segment = SegmentTokens()
    for piece in (
        Prompted("", (1, 2)),
        Sampled((3, 4), (0.0, 0.0), 0),
        Sampled((5,), (0.0,), 0),
        Sampled((), (), 0, routing=(b"a", b"b")),
        Sampled((6,), (0.0,), 1, routing=(b"c",)),
    ):
        segment.add(piece)
    assert segment.routing == [b"", b"a", b"b", b"c"]


@pytest.mark.slow
def test_a_server_s_routing_is_kept_through_a_pause(servers, tmp_path):
    folder = tiny.save_model(tmp_path, "qwen3_moe")

    async def sample(url):
        async with calling(
            [folder] * 2, EngineConfig(kind="sglang", urls=(url,)), train=REPLAY
        ) as caller:
            await caller.ask("a", text(20), 100)
            await caller.progress()
            await caller.update()
            await caller.finish()
        assert set(caller.versions("a")) == {0, 1}
        return examples_of(caller)

    with ExitStack() as stack:
        url = servers.start(stack, "sglang", ROUTING_FLAG, model=folder).url
        metrics = metrics_of(folder, asyncio.run(sample(url)))
    assert (metrics.replayed_share, metrics.rerouted_share) == (1, 0)
