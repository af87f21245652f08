"""A real run, seen from outside as it goes: its status, its report and its metrics."""

import os
import re
import socket
from contextlib import suppress
from itertools import pairwise
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.analysis.browser import chromium, opened
from tests.cluster.nodes import addresses_off_loopback
from tests.driver.metrics.boards import OFFLINE, in_tensorboard, in_wandb


@pytest.mark.slow
def test_a_run_that_waits_on_its_tools_says_so_everywhere(project, background):
    project.write_tasks(
        [{"id": "a", "turns": 1, "wait_s": 2}, {"id": "b", "turns": 2, "wait_s": 2}]
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        settings = [f"metrics.prometheus_port={port}", "schedule.policy=sync", "updates=1000"]
        assert "metrics.prometheus_port: Address already" in project.run(*settings, code=2).stderr
    command = project.run_command(*settings, "metrics.wandb_project=tests")
    homes = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), str(project.folder / "wandb"))
    driver = background(command, env=os.environ | OFFLINE | homes)

    def scraped(name):
        with suppress(OSError):
            page = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read()
            found = re.search(rf'^ray_rollover_{name}{{.*run="run".*}} (\S+)', page.decode(), re.M)
            return found and float(found[1])

    project.until(driver, lambda status: "for the set-up" in status["why"].get("waiting", ""))
    project.until(driver, lambda status: status["version"] >= 3 and scraped("run_version"))
    project.until(driver, lambda _: (scraped("ledger_admitted") or 0) >= 18)  # Ray's copy lags
    assert not [each.path for each in driver.memory_maps() if "libtorch" in each.path]
    assert not addresses_off_loopback([driver, *driver.children(recursive=True)])
    project.until(
        driver,
        lambda status: (
            status["why"]["limit"].startswith("Environments and tools limit the run")
            and re.search(r"before the next update: \d in a tool call", status["why"]["waiting"])
            and re.match(r"t\d+ on '[ab]': in a tool call", status["why"].get("oldest", ""))
        ),
    )
    project.output("report", project.run_dir, "--out", out := project.folder / "report.html")
    with chromium() as browser, opened(browser, out) as page:
        assert page.locator("#summary dd").first.text_content().startswith("running")
        assert page.locator(".drawn").count() and page.locator("#kv circle").count()

    driver.terminate()
    driver.wait(60)
    rewards = {each["version"]: each["mean_reward"] for each in project.status()["history"]}
    assert in_tensorboard(project.run_dir)["update/reward"] == pytest.approx(rewards)
    assert {e["run/version"]: e["update/reward"] for e in in_wandb(project.run_dir)} == rewards
    for row in project.rows():
        spans = row["timeline"]
        assert all(one["end_s"] == other["start_s"] for one, other in pairwise(spans))
        if row["outcome"] == "trained":
            calls = [each for each in spans if each["doing"] == "tool_call"]
            assert len(calls) == row["turns"] and spans[-1] is calls[-1]
            assert all(each["end_s"] - each["start_s"] >= 2 for each in calls)
