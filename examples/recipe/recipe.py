"""The Kimi K3 recipe in small: a cold start, nine effort specialists, and one student of them all.

    python examples/recipe/recipe.py runs/recipe [--seed N] [--domains copy next flip]

It writes a config for each stage, and gives it to `rollover`. Stop it in any way, and start it
again: finished stages are passed over, and the one under way is resumed.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from drills import RULES

from rollouts.runs import read_trajectories

ROLLOVER = [sys.executable, "-P", "-m", "launch"]
DRILLS = Path(__file__).resolve().with_name("drills.py")
TAUS = {"max": [2.0], "high": [1.6, 1.3], "low": [1.3, 1.0, 0.7]}
"""Each specialist's tau, stage by stage."""
COLD_START_STEPS, SPECIALIST_UPDATES, STUDENT_UPDATES = 800, 45, 150
COMMON = {
    "sampling": {"max_turn_tokens": 16},
    "schedule": {"groups_per_update": 8, "group_size": 8},
    "kv": {"device_bytes": 100_000_000},
    "engine": {"threads": 1},
}


def tasks(domain: str, held_out: bool = False, **more: object) -> dict:
    file = f"{domain}-held-out.jsonl" if held_out else f"{domain}.jsonl"
    return {"file": file, "env": f"{DRILLS}:Drill", "domain": domain, "eval": held_out, **more}


def exam(domain: str, level: str, **more: object) -> dict:
    """Held-out tasks, under the last budget of an effort level."""
    return tasks(domain, True, name=f"{domain}-{level}", tau=TAUS[level][-1], **more)


def stages(domains: list[str], scale: float):
    """Each one's command, name and config. Paths are relative to the recipe's folder."""
    cold_steps, updates, student_updates = (
        max(1, round(scale * each))
        for each in (COLD_START_STEPS, SPECIALIST_UPDATES, STUDENT_UPDATES)
    )
    pairs = [(domain, level) for domain in domains for level in TAUS]
    cold = {"model": {"name": "./cold-start/checkpoints/v0"}}
    learner = cold | {"effort": {"budgets": "budgets"}, "eval": {"every": 10**6, "samples": 2}}
    yield "run", "cold-start", {
        "updates": 0,
        "model": {"name": "./model"},
        "cold_start": {"steps": cold_steps, "batch_size": 33, "learning_rate": 2e-3},
        "train": {"threads": 1},
        "tasks": [tasks(domain, solver=f"{DRILLS}:solve") for domain in domains],
    }  # fmt: skip
    yield "collect", "budgets", cold | {
        "eval": {"samples": 8},
        "tasks": [tasks(domain, count=40) for domain in domains],
    }  # fmt: skip
    for domain, level in pairs:
        yield "run", f"{domain}-{level}", learner | {
            "updates": updates,
            "train": {"learning_rate": 3e-4, "threads": 1},
            "tasks": [tasks(domain, tau=TAUS[level]), exam(domain, level)],
        }  # fmt: skip
    last = f"checkpoints/v{updates}"
    yield "run", "student", learner | {
        "updates": student_updates,
        "schedule": {"groups_per_update": 72, "group_size": 1},
        "train": {"learning_rate": 5e-4, "threads": 1},
        "tasks": [tasks(domain, effort=level) for domain, level in pairs]
        + [exam(domain, level, effort=level) for domain, level in pairs],
        "teachers": [
            {"domain": domain, "effort": level, "model": f"./{domain}-{level}/{last}"}
            for domain, level in pairs
        ],
    }  # fmt: skip


def toml(config: dict) -> str:
    def keys(table: dict) -> str:
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())

    tables = {key: each for key, each in config.items() if isinstance(each, dict | list)}
    text = keys({key: each for key, each in config.items() if key not in tables})
    for name, each in tables.items():
        entries, header = (each, f"[[{name}]]") if isinstance(each, list) else ([each], f"[{name}]")
        text += "".join(f"\n{header}\n{keys(entry)}" for entry in entries)
    return text


def carry_out(command: str, run_dir: Path, config: dict) -> None:
    words = [command, run_dir.with_suffix(".toml"), "--run-dir", run_dir]
    if (run_dir / "journal").exists():
        words = ["resume", run_dir]  # which changes nothing in a run that has finished
    else:
        run_dir.with_suffix(".toml").write_text(toml(config))
    print("\n$ rollover", *words, flush=True)
    with subprocess.Popen([*ROLLOVER, *words]) as process:
        try:
            process.wait()
        except KeyboardInterrupt:  # it has heard too, and is storing what it has sampled
            process.wait()
    if process.returncode:
        sys.exit(process.returncode)


def exam_results(run_dir: Path) -> dict[tuple[str, bool], tuple[float, float, float]]:
    """Mean reward, raw reward and tokens, by source and by whether it had been trained."""
    rows = defaultdict(list)
    for each in read_trajectories(run_dir):
        if each.outcome == "collected":
            versions = [version for version in each.versions if version is not None]
            rows[each.source, versions[0] > 0].append((each.reward, each.raw_reward, len(versions)))
    return {key: tuple(map(fmean, zip(*each, strict=True))) for key, each in rows.items()}


def report(folder: Path, domains: list[str]) -> None:
    student, gains = exam_results(folder / "student"), []
    print("\nOn held-out tasks: reward (before the effort penalty), and sampled tokens")
    print(f"{'':10}{'cold start':>21}{'teacher':>21}{'student':>21}  gain kept")
    for name in (f"{domain}-{level}" for domain in domains for level in TAUS):
        teacher = exam_results(folder / name)
        cold, taught, learned = teacher[name, False], teacher[name, True], student[name, True]
        gains.append((learned[0] - cold[0], taught[0] - cold[0]))
        cells = ("{:8.2f} ({:.2f}) {:5.1f}".format(*each) for each in (cold, taught, learned))
        print(f"{name:10}{''.join(cells)}{gains[-1][0] / (gains[-1][1] or 1):11.0%}")
    kept, gained = map(sum, zip(*gains, strict=True))
    print(f"The student keeps {kept / gained:.1%} of its teachers' gain over the cold start.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--domains", nargs="+", choices=RULES, default=[*RULES])
    parser.add_argument("--scale", type=float, default=1.0, help="of the length of every stage")
    options = parser.parse_args()
    if not (options.folder / "cold-start.toml").exists():
        from make import make_model, make_tasks

        make_model(options.folder / "model")
        make_tasks(options.folder)
    for command, name, config in stages(options.domains, options.scale):
        carry_out(command, options.folder / name, {"seed": options.seed} | COMMON | config)
    report(options.folder, options.domains)


if __name__ == "__main__":
    main()
