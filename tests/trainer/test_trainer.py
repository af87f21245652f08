from functools import partial
from random import Random

import pytest
import torch

from rollouts.config.schema import TrainConfig
from rollouts.models.loading import HOST, best_device
from rollouts.trainer import masked_attention, output_layer
from rollouts.trainer.trainer import Trainer
from rollouts.types.examples import Example
from tests import tiny

DEVICE = best_device()
exact = partial(TrainConfig, dtype="float32")
PROMPT = list(range(10, 30))
SEQUENCES = [
    ([*PROMPT, 40, 41, 42, 43, 44], [20, 21, 24], 1.0),
    ([*PROMPT, 40, 41, 50], [20, 21, 22], -0.5),
    ([*PROMPT, 40, 41, 50], [22], 0.25),
    ([*PROMPT, 60, 61], [20, 21], -1.0),
    ([7, 8, 9, 10], [2, 3], 2.0),
]


def examples(model, temperature=1.0, drift=0.0):
    return [
        Example(
            token_ids=ids,
            targets=targets,
            logprobs=(tiny.plain_logprobs(model, ids, temperature)[targets] + drift).tolist(),
            advantage=advantage,
        )
        for ids, targets, advantage in SEQUENCES
    ]


@pytest.mark.parametrize("micro_batch_tokens", [1, 512])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_step_is_that_of_the_formula_on_separate_sequences(family, micro_batch_tokens, tmp_path):
    reference = tiny.load(tiny.save_model(tmp_path / "v0", family))
    batch = examples(reference, temperature=0.7, drift=0.1)
    loss = 0
    for each in batch:
        new = tiny.plain_logprobs(reference, each.token_ids, 0.7)[each.targets]
        loss -= ((new - torch.tensor(each.logprobs)).exp() * each.advantage).sum() / 40
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters()])

    config = exact(learning_rate=1e-3, micro_batch_tokens=micro_batch_tokens)
    trainer = Trainer(tmp_path / "v0", config, 0.7, DEVICE)
    with torch.device("meta"):  # a tensor made without naming its device would fail here
        metrics = trainer.update(batch, sampled_tokens=40)
    trainer.snapshot().write(tmp_path / "v1")

    assert (metrics.loss, metrics.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
    stepped = tiny.load(tmp_path / "v1").parameters()
    for before, after in zip(reference.parameters(), stepped, strict=True):
        clear = before.grad.abs() > 1e-4  # Adam's first step is the gradient's sign
        assert torch.allclose((before - after)[clear], 1e-3 * before.grad.sign()[clear], atol=1e-5)


def gradients(folder, batch, **config):
    trainer = Trainer(folder, exact(max_grad_norm=1e9, **config), 0.7, DEVICE)
    found, parameters = {}, trainer._model.named_parameters()
    trainer._optimizer.register_step_pre_hook(
        lambda *_: found.update({n: e.grad.to(HOST, copy=True) for n, e in parameters})
    )
    return trainer.update(batch, sampled_tokens=40), found


def long_examples(model):
    """Two groups, with branches on both sides of the length at which attention is cut in runs."""
    rng, batch = Random(0), []
    for prompt in (rng.choices(range(2, 250), k=size) for size in (150, 9)):
        stems = [prompt + rng.choices(range(2, 250), k=size) for size in (3, 60, 140)]
        for stem in stems * 2:
            ids = stem + rng.choices(range(2, 250), k=rng.randint(1, 90))
            targets = sorted(rng.sample(range(len(prompt), len(ids)), 3))
            logprobs = tiny.plain_logprobs(model, ids, 0.7)[targets].tolist()
            advantage = rng.uniform(-1, 1)
            batch.append(
                Example(token_ids=ids, targets=targets, logprobs=logprobs, advantage=advantage)
            )
    return batch


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma3_text", {"final_logit_softcapping": 2.0}),
        ("phi", {}),  # its output layer has a bias
        ("granite", {"logits_scaling": 3.0}),
        ("qwen3_moe", {}),
    ],
)
def test_no_way_of_saving_work_or_memory_changes_the_gradient(
    family, changes, tmp_path, monkeypatch
):
    monkeypatch.setitem(output_layer.CHUNK_LOGITS, DEVICE.type, 5 * tiny.VOCABULARY)
    monkeypatch.setitem(masked_attention.RUN_TOKENS, DEVICE.type, 64)
    monkeypatch.setitem(masked_attention.TILE_TOKENS, DEVICE.type, 48)
    reference = tiny.load(tiny.save_model(tmp_path, family, **changes))
    batch = long_examples(reference)
    for each in batch:
        new = tiny.plain_logprobs(reference, each.token_ids, 0.7)[each.targets]
        (-((new - new.detach()).exp() * each.advantage).sum() / 40).backward()
    for size, recomputes in [(1, False), (100, True), (250, False), (400, True), (10_000, False)]:
        settings = {"micro_batch_tokens": size, "activation_checkpointing": recomputes}
        _, found = gradients(tmp_path, batch, **settings)
        for name, parameter in reference.named_parameters():
            assert torch.allclose(found[name], parameter.grad, atol=2e-5), (size, name)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "phi", "granite"])
def test_bfloat16_changes_the_gradient_by_rounding_alone(family, tmp_path):
    """Every expert is chosen, or rounding would send a few tokens to others."""
    model = tiny.save_model(tmp_path, family, initializer_range=0.05, num_experts_per_tok=4)
    batch, found = long_examples(tiny.load(model))[:4], []
    for dtype, recomputes in [("float32", False), ("bfloat16", False), ("bfloat16", True)]:
        _, own = gradients(model, batch, dtype=dtype, activation_checkpointing=recomputes)
        found.append(torch.nn.utils.parameters_to_vector(own.values()))
    for rounded in found[1:]:
        assert rounded.dtype == torch.float32
        assert 1e-3 < (rounded - found[0]).norm() / found[0].norm() < 0.05


def test_checkpointing_keeps_fewer_activations_and_no_logits_are_kept(tmp_path):
    model = tiny.save_model(tmp_path, vocab_size=1009)

    def kept(**config):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: shapes.append(tensor.shape) or tensor, lambda tensor: tensor
        ):
            gradients(model, long_examples(tiny.load(model).requires_grad_(False)), **config)
        assert not any(shape[-1:] == (1009,) and shape[-2] not in (0, 32) for shape in shapes)
        return sum(shape.numel() for shape in shapes)

    assert kept(activation_checkpointing=True) < kept() / 4


def test_the_cold_start_lowers_its_loss(model):
    batch = examples(tiny.load(model))
    trainer = Trainer(model, exact(learning_rate=1e-2), 1.0, DEVICE)
    losses = [trainer.sft_step(batch).loss for _ in range(10)]
    logprobs = [value for each in batch for value in each.logprobs]
    assert losses[0] == pytest.approx(-sum(logprobs) / len(logprobs), rel=1e-4)
    assert losses[-1] < losses[0] / 2


def test_a_gradient_that_is_not_finite_leaves_no_trace(model, tmp_path):
    huge = Example(token_ids=[2, 3], targets=[1], logprobs=[-5.5], advantage=1e38)
    batch = examples(tiny.load(model))
    for name, batches in {"plain": [batch, batch], "hit": [batch, [huge], batch]}.items():
        trainer = Trainer(model, exact(ratio_min=0, ratio_max=1e9), 1.0, DEVICE)
        skips = [trainer.update(each, sampled_tokens=1).skipped for each in batches]
        assert skips == [each is not batch for each in batches]
        trainer.snapshot().write(tmp_path / name)
    plain, hit = (tmp_path / name / "model.safetensors" for name in ("plain", "hit"))
    assert plain.read_bytes() == hit.read_bytes()


def test_a_distilled_token_s_advantage_is_its_clipped_log_ratio_to_the_teacher(model):
    reference, ids, targets = tiny.load(model), [*PROMPT, 40, 41, 42], [20, 21, 22]
    student = tiny.plain_logprobs(reference, ids, 0.7)[targets]
    # Sampled by older weights: the advantage is against the student as it is now.
    ratios, advantages = torch.tensor([1.0, 1.5, 0.8]), torch.tensor([0.5, 2.0, -2.0])
    sampled = student.detach() - ratios.log()
    (-((student - sampled).exp() * advantages).sum() / 40).backward()
    teacher = student.detach() + torch.tensor([0.5, 3.0, -9.5])
    score_request = Example(
        token_ids=ids, targets=targets, logprobs=sampled.tolist(), teacher_logprobs=teacher.tolist()
    )
    metrics, found = gradients(model, [score_request], distill_clip=2.0)
    assert (metrics.loss, metrics.teacher_kl) == pytest.approx((-1.9 / 40, 2.0), abs=1e-4)
    for name, parameter in reference.named_parameters():
        assert torch.allclose(found[name], parameter.grad, atol=1e-5)


def test_moving_takes_the_weights_and_the_optimizer_along(model):
    """The meta device stands in for another, so that what stays behind shows."""
    trainer = Trainer(model, exact(), 1.0, DEVICE)
    trainer.update(examples(tiny.load(model)), sampled_tokens=40)
    trainer.move_to(torch.device("meta"))
    parameters, state = list(trainer._model.parameters()), trainer._optimizer.state
    moments = [value for each in parameters for value in state[each].values()]
    assert len(moments) == 3 * len(parameters) == 3 * len(state)
    assert all(each.is_meta for each in (*parameters, *trainer._model.buffers(), *moments))


def test_a_trainer_that_leaves_its_device_or_is_restored_takes_the_same_next_step(model, tmp_path):
    batch, config = examples(tiny.load(model)), exact(learning_rate=1e-3)
    trainer = Trainer(model, config, 1.0, DEVICE)
    trainer.update(batch, 40)
    trainer.snapshot().write(tmp_path, tmp_path)
    trainer.move_to(HOST)
    trainer.move_to(DEVICE)
    restored = Trainer(tmp_path, config, 1.0, DEVICE)
    restored.load_optimizer(tmp_path)
    ours, theirs = ([e.update(batch, 40).loss for _ in range(3)] for e in (trainer, restored))
    assert ours == pytest.approx(theirs, rel=1e-5)
