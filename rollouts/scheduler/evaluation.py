"""One evaluation: every task of the evaluation sources, on one version."""

from msgspec import Struct

from rollouts.scheduler.commands import Emit, RecordEvaluation


class EvaluationScore(Struct):
    tasks: int
    drawn: int = 0
    finished: int = 0
    failed: int = 0
    total_reward: float = 0.0


class Evaluation(Struct):
    version: int
    scores: dict[int, EvaluationScore]
    """The score of each source, by its number."""
    active: int = 0

    def next_task(self) -> tuple[int, int] | None:
        """Returns the next (source, task index) to evaluate, or None once all are drawn."""
        for source, score in self.scores.items():
            if score.drawn < score.tasks:
                score.drawn += 1
                return source, score.drawn - 1
        return None

    def record(self, source: int, reward: float | None) -> None:
        score = self.scores[source]
        self.active -= 1
        if reward is None:
            score.failed += 1
        else:
            score.finished += 1
            score.total_reward += reward

    def report(self, emit: Emit) -> None:
        for source, score in self.scores.items():
            emit(
                RecordEvaluation(
                    version=self.version,
                    source=source,
                    mean_reward=score.total_reward / score.finished if score.finished else None,
                    finished=score.finished,
                    failed=score.failed,
                    reason="every trajectory of the evaluation has ended",
                )
            )
