"""The `rollover` command: parses arguments, calls the packages and prints results.

Each command imports what it needs when it runs, so that looking at a run never loads Ray or torch.
"""

import argparse
import io
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rollouts.analysis.replay import command as replaying
from rollouts.analysis.simulate import command as simulating
from rollouts.analysis.status import status_json, status_text
from rollouts.base.errors import InputError, RunError
from rollouts.base.terminal import json_text, printable
from rollouts.store.claims import claim_existing, claim_new
from rollouts.store.run_dir import RunDir
from synth import flags


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    _stop_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # or NumPy and Arrow start one for every core
    arguments.own_trainer = _own_trainer(getattr(arguments, "trainer_link", None))
    try:
        arguments.command(arguments)
    except (InputError, RunError) as error:
        if arguments.own_trainer:
            arguments.own_trainer.fail(error)
        else:
            print(f"rollover: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("rollover: interrupted", file=sys.stderr)
        return 1
    except BrokenPipeError:  # whoever read the output has gone, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _own_trainer(descriptor: int | None) -> Any:
    """Connects to the user's trainer, if `rollouts.live` started this process."""
    if descriptor is None:
        return None
    from rollouts.driver.trainer_link import OwnTrainer

    return OwnTrainer(descriptor)


def _stop_on_signals() -> None:
    """Every way of stopping acts as Ctrl-C, so that there is one way to clean up."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs begin without it
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))


def _demo(arguments: argparse.Namespace) -> None:
    from cluster.demo import demo

    path = arguments.run_dir or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    with claim_new(path) as run_dir, _reporting(path, arguments):
        demo(run_dir)
    _suggest(
        "run",
        RunDir(path).demo_config,
        "--run-dir",
        f"{path}-sync",
        "--set",
        "schedule.policy=sync",
    )


def _run(arguments: argparse.Namespace) -> None:
    from rollouts.config.file import load_config
    from rollouts.driver.preparation import check_trainer, prepare_start

    config = load_config(arguments.config, arguments.set)
    check_trainer(config, arguments.own_trainer)
    with claim_new(arguments.run_dir) as run_dir, _reporting(arguments.run_dir, arguments):
        prepared = prepare_start(run_dir, config, arguments.config.resolve().parent)

        from cluster.run import Runner

        Runner(run_dir, prepared, arguments.address, own_trainer=arguments.own_trainer).run()


def _collect(arguments: argparse.Namespace) -> None:
    arguments.set.append("train.kind=none")
    _run(arguments)


def _resume(arguments: argparse.Namespace) -> None:
    from rollouts.driver.preparation import check_trainer, prepare_resumption

    own_trainer = arguments.own_trainer
    with claim_existing(arguments.dir) as run_dir:
        if (prepared := prepare_resumption(run_dir, arguments.set)) is None:
            print(status_text(run_dir))
            print("\nIt has finished, so nothing has changed. To extend it, add --set updates=N.")
            if own_trainer:
                own_trainer.finished(run_dir)
            return
        check_trainer(prepared.config, own_trainer)

        from cluster.demo import crawl_library
        from cluster.run import Runner

        with _reporting(arguments.dir, arguments):
            Runner(
                run_dir, prepared, arguments.address, crawl_library, own_trainer=own_trainer
            ).run()


@contextmanager
def _reporting(path: Path, arguments: argparse.Namespace) -> Iterator[None]:
    """Prints the run's status when the block ends, and the commands to try next."""
    run_dir, address = RunDir(path), getattr(arguments, "address", None)
    try:
        yield
    except BaseException as error:
        if arguments.own_trainer:
            print("The run has stopped. To go on, start its trainer again.")
        elif run_dir.checkpoint(0).exists():
            print(f"\n{status_text(run_dir)}\n\nTo go on from here:")
            _suggest("resume", path, *(["--address", address] if address else []))
        elif isinstance(error, KeyboardInterrupt):
            print("Nothing had been sampled yet. To go on, give the same command again.")
        raise
    print(f"\n{status_text(run_dir)}\n\nTry next:")
    _suggest("report", path, "--out", path / "report.html")
    _suggest("replay", path)
    _suggest("export", path, "--out", path / "all.parquet")


def _suggest(*words: object) -> None:
    program = [sys.executable, sys.argv[0]] if sys.argv[0].endswith(".py") else sys.argv[:1]
    print(f"  {shlex.join(map(str, [*program, *words]))}")


def _check(arguments: argparse.Namespace) -> None:
    from rollouts.analysis.check.text import check_text
    from rollouts.config.file import load_config
    from synth.checks import check_all

    checked = check_all(load_config(arguments.config, arguments.set), arguments.replies)
    print(json_text(checked) if arguments.json else check_text(checked))


def _compare(arguments: argparse.Namespace) -> None:
    from rollouts.analysis.comparison import compare, comparison_text

    figures = compare(RunDir(arguments.dir))
    as_json = json_text({"harnesses": figures})
    print(as_json if arguments.json else comparison_text(figures))


def _status(arguments: argparse.Namespace) -> None:
    print((status_json if arguments.json else status_text)(RunDir(arguments.dir)))


def _export(arguments: argparse.Namespace) -> None:
    from rollouts.analysis.progress import Progress
    from rollouts.store.export import export

    with Progress(stderr=True) as progress:
        count = export(RunDir(arguments.dir), arguments.out, partial(progress.count, "exporting"))
    print(f"Wrote {count:,} trajectories to {arguments.out}")


def _merge(arguments: argparse.Namespace) -> None:
    from rollouts.models.lora import merge_adapter

    merge_adapter(arguments.checkpoint, arguments.out)
    print(f"Wrote the merged model to {arguments.out}")


def _report(arguments: argparse.Namespace) -> None:
    from rollouts.analysis.progress import Progress
    from rollouts.analysis.report.write import write_report

    with Progress(stderr=True) as progress:
        count = write_report(RunDir(arguments.dir), arguments.out, arguments.show, progress)
    print(f"Wrote a report of {count:,} trajectories to {arguments.out}")


def _crawl(arguments: argparse.Namespace) -> None:
    plan = flags.plan_of(arguments)

    from cluster.synthesis import crawl
    from synth.wording import crawl_summary

    report = crawl(plan, arguments.graph, arguments.workers, arguments.address)
    print(f"{printable(crawl_summary(report, arguments.graph))}\n\nTry next:")
    _suggest("synth", "--graph", arguments.graph, "--count", 1000, "--out", "tasks.jsonl")


def _synth(arguments: argparse.Namespace) -> None:
    from rollouts.analysis.progress import Progress
    from synth.assignments.file import AssignmentRequest, write_assignments
    from synth.tasks.file import write_tasks
    from synth.wording import written_text

    asked = flags.request_of(arguments)
    with Progress(stderr=True) as progress:
        if isinstance(asked, AssignmentRequest):
            written = write_assignments(asked, progress)
        else:
            written = write_tasks(asked, progress)
    text = printable(written_text(written, arguments.out))
    print(json_text(written) if arguments.json else text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rollover", description="A rollout scheduler for long-horizon agent RL."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[..., None], text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        subparser.set_defaults(command=command)
        return subparser

    demo = add("demo", _demo, "Go from a web site to a trained checkpoint, on embedded defaults.")
    demo.add_argument("--run-dir", type=Path, metavar="DIR", help="by default a new one in runs/")

    run = add("run", _run, "Start a run.")
    collect = add("collect", _collect, "Play every task, and train nothing.")
    for starter in (run, collect):
        starter.add_argument("config", type=Path, metavar="CONFIG.toml")
        starter.add_argument(
            "--run-dir", type=Path, required=True, metavar="DIR", help="new or empty"
        )

    check = add("check", _check, "Load tasks, rewards and environments, with no model and no Ray.")
    check.add_argument("config", type=Path, metavar="CONFIG.toml")
    check.add_argument(
        "--replies", type=Path, metavar="FILE.jsonl", help="play the first source with these turns"
    )

    compare = add("compare", _compare, "Compare a run's harnesses on the same tasks.")

    resume = add("resume", _resume, "Go on with a run that has stopped, crashed or finished.")

    status = add("status", _status, "Show where a run stands, during it or after.")

    export = add("export", _export, "Write every trajectory, pending ones too, to one file.")
    export.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help=".parquet or .jsonl"
    )

    merge = add("merge", _merge, "Add a LoRA checkpoint to its base, and save one whole model.")
    merge.add_argument("checkpoint", type=Path, metavar="DIR/checkpoints/vN")
    merge.add_argument("--out", type=Path, required=True, metavar="FOLDER")

    report = add("report", _report, "Write one HTML page about a real or a simulated run.")
    report.add_argument("--out", type=Path, required=True, metavar="FILE.html")
    report.add_argument(
        "--show", action="append", default=[], metavar="ID", help="include this trajectory, whole"
    )

    replay = add(
        "replay", replaying.run, "Feed the journal to the scheduler, and compare every decision."
    )
    replaying.add_flags(replay)

    simulate = add(
        "simulate", simulating.run, "Run the scheduler against a cost model of a cluster."
    )
    simulating.add_flags(simulate)

    crawl = add("crawl", _crawl, "Build or extend a concept graph, from sites or seed concepts.")
    synth = add("synth", _synth, "Write tasks from a concept graph, or generate assignments.")
    flags.add_crawl_flags(crawl)
    flags.add_synth_flags(synth)

    for driver in (run, collect, resume):
        driver.add_argument("--trainer-link", type=int, help=argparse.SUPPRESS)
    for driver in (run, collect, resume, crawl):
        driver.add_argument("--address", help="of a Ray cluster; by default a private one starts")
    for configured in (run, collect, check, resume, replay, simulate):
        configured.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="override a config key"
        )
    for printer in (check, status, compare, simulate, synth):
        printer.add_argument("--json", action="store_true", help="print one JSON object")
    for reader in (resume, status, compare, export, report, replay):
        reader.add_argument("dir", type=Path, metavar="DIR", help="a run's directory")
    return parser


if __name__ == "__main__":
    sys.exit(main())
