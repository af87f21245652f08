"""A user's trainer, on `rollouts.live`."""

import subprocess
import sys
import time

import pytest
import torch

from rollouts.live import InputError, LiveRun, RunError
from rollouts.runs import read_batches
from tests import tiny
from tests.project import ROOT


@pytest.mark.slow
def test_the_example_is_killed_goes_on_and_makes_the_steps_of_its_stored_batches(
    project, background, forked_workers
):
    project.use_chains()
    command = [sys.executable, ROOT / "examples/own_trainer/train.py", project.config]
    command += [project.run_dir, "kv.across_updates=recompute", "schedule.max_staleness=1"]
    trainer = background([*command, "updates=1000"])
    project.until(trainer, lambda status: status["version"] >= 3)
    trainer.kill()
    for _ in range(300):
        if (status := project.status())["state"] != "running":
            break
        time.sleep(0.1)
    assert status["state"] == "stopped"
    last = status["version"] + 3
    subprocess.run([*command, f"updates={last}"], check=True)
    subprocess.run(command, check=True)  # there is nothing left to do

    assert max(tiny.logprob_gaps(project.run_dir, project.rows(), 1.0)) < 1e-3
    model = tiny.load(project.run_dir / "checkpoints/v0")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)
    for batch in read_batches(project.run_dir):
        for each in batch.trajectories:
            mask, old = torch.tensor(each.loss_mask), [value or 0 for value in each.logprobs]
            ratio = (tiny.plain_logprobs(model, each.token_ids) - torch.tensor(old))[mask].exp()
            gain = ratio[(ratio >= 0.5) & (ratio <= 2)].sum() * each.advantage
            (-gain / batch.sampled_tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    published = tiny.load(project.run_dir / f"checkpoints/v{last}")
    torch.testing.assert_close(model.state_dict(), published.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_batch_is_handed_out_again_until_weights_that_load_are_published(project, address):
    def opened():
        overrides = ["updates=3", "schedule.placement=disaggregated"]
        return LiveRun(project.config, project.run_dir, overrides=overrides, address=address)

    with opened() as run:
        model, batches = tiny.load(run.checkpoint.weights), run.batches()
        first = next(batches)
        with pytest.raises(InputError, match="save_pretrained"), run.publishing():
            pass
        with pytest.raises(InputError, match="outside any wrapper"), run.publishing() as new:
            wrapped = {f"wrapper.{name}": each for name, each in model.state_dict().items()}
            model.save_pretrained(new.weights, state_dict=wrapped)
        with pytest.raises(InputError, match="another model"), run.publishing() as new:
            tiny.save_model(new.weights, vocab_size=300)
        with pytest.raises(InputError, match="before asking for the next"):
            next(batches)
    assert (project.status()["state"], project.status()["version"]) == ("stopped", 0)
    assert "Start that program" in project.resume(code=2).stderr
    assert "train.kind cannot change" in project.resume("train.kind=embedded", code=2).stderr

    handed = []
    with opened() as run:
        for batch in run.batches():
            handed.append(batch)
            with run.publishing() as new:
                model.save_pretrained(new.weights)
                (new.state / "note").write_text(str(new.version))
            assert (run.checkpoint.state / "note").read_text() == str(batch.version + 1)
    assert handed[0] == first and len(handed) == project.status()["version"] == 3
    for live, stored in zip(handed, read_batches(project.run_dir), strict=True):
        assert live.sampled_tokens == stored.sampled_tokens
        for one, other in zip(live.trajectories, stored.trajectories, strict=True):
            for name in ("trajectory_id", "token_ids", "loss_mask", "advantage", "task"):
                assert getattr(one, name) == getattr(other, name)
    assert project.rows() and (run.checkpoint.weights / "tokenizer.json").exists()


def test_a_bad_config_is_raised_in_the_trainer_s_own_process(project):
    bad = LiveRun(project.config, project.run_dir, overrides=["updats=3"])
    with pytest.raises(InputError, match="Did you mean updates"), bad:
        pass
    assert not project.run_dir.exists()


@pytest.mark.slow
def test_a_driver_that_stops_during_a_step_is_reported_in_place_of_the_failed_save(
    project, address
):
    with LiveRun(project.config, project.run_dir, address=address) as run:
        next(run.batches())
        run._driver.terminate()
        run._driver.wait()
        with pytest.raises(RunError, match="Start again to resume"), run.publishing() as new:
            (new.state / "note").write_text("")
