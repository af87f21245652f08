"""`rollover replay`. Every command loads this module, so it imports the rest only as it runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rollouts.base.errors import InputError, RunError
from rollouts.base.terminal import printable
from rollouts.store.claims import claim_new
from rollouts.store.run_dir import RunDir

_MODES = {"out": ["rescore"], "run_dir": ["train"], "set": ["train", "episode"]}
"""The modes with which each option may be used."""


def add_flags(parser: ArgumentParser) -> None:
    way = parser.add_argument_group("instead").add_mutually_exclusive_group()
    way.add_argument("--show", metavar="ID", help="tell one trajectory's story")
    way.add_argument("--episode", metavar="ID", help="repeat its actions in a fresh environment")
    way.add_argument("--rescore", metavar="FILE.py:FUNC", help="grade every finished one again")
    way.add_argument("--train", action="store_true", help="make the updates again, with no engine")
    parser.add_argument("--out", type=Path, metavar="FILE", help="for --rescore's new rewards")
    parser.add_argument("--run-dir", type=Path, metavar="NEW", help="for --train's checkpoints")


def run(flags: Namespace) -> None:
    given = {name for name, value in vars(flags).items() if value not in (None, False, [])}
    for option, modes in _MODES.items():
        if option in given and not given & set(modes):
            raise InputError(f"--{option.replace('_', '-')} goes with --{' or --'.join(modes)}.")
    ways = {"show": _show, "episode": _episode, "rescore": _rescore, "train": _train}
    next((way for name, way in ways.items() if name in given), _decisions)(flags)


def _show(flags: Namespace) -> None:
    from rollouts.analysis.replay.story import story

    print(story(RunDir(flags.dir), flags.show))


def _episode(flags: Namespace) -> None:
    from rollouts.analysis.replay.episode import replay_episode

    turns = replay_episode(RunDir(flags.dir), flags.episode, flags.set)
    print(f"A fresh environment gave the same observations and rewards, over {turns:,} turns.")


def _rescore(flags: Namespace) -> None:
    from rollouts.analysis.replay.rescore import rescore

    tallies = rescore(RunDir(flags.dir), flags.rescore, flags.out)
    for source, tally in tallies.items():
        print(printable(f"{source}: {tally.line()}"))
    if not any(tally.graded for tally in tallies.values()):
        raise RunError(
            "no trajectory could be graded." if tallies else "no trajectory has finished."
        )
    if flags.out:
        print(f"Wrote each trajectory's two rewards to {flags.out}")


def _train(flags: Namespace) -> None:
    if flags.run_dir is None:
        raise InputError("--train needs --run-dir, a new directory for its checkpoints.")
    with claim_new(flags.run_dir) as new:
        from rollouts.analysis.replay.training import train_again

        train_again(RunDir(flags.dir), new, flags.set, print)


def _decisions(flags: Namespace) -> None:
    from rollouts.analysis.replay.decisions import replay

    replayed = replay(RunDir(flags.dir))
    if replayed.decisions is None:
        print("Another scheduler revision wrote this journal, so decisions were not compared.")
    else:
        print(f"Replayed {replayed.events:,} events: all {replayed.decisions:,} decisions match.")
    print(f"The ledger matches the {replayed.trajectories:,} stored trajectories.")
