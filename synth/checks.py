"""Checks a config, with the sources that only this package can read. It loads what those need."""

from pathlib import Path

from rollouts.checks import SAMPLE_TASKS, Check, Samples, check
from rollouts.config import Config
from rollouts.seeds import task_seed


def check_all(config: Config) -> Check:
    generated = {}
    for number, source in enumerate(config.tasks):
        if source.type:
            from synth.assignments.generator import SourceGenerator

            generator = SourceGenerator(config, number)
            made = (generator.draw(task_seed(config.seed, number, n)) for n in range(SAMPLE_TASKS))
            generated[number] = Samples([(e.task, e.bundle) for e in made], generator.notices)
        elif source.graph:
            from synth.graph.store import read_graph

            read_graph(Path(source.graph))
    return check(config, generated)
