"""Forms the groups that admission has room for: draws each one's task, and assigns ids."""

from msgspec import Struct

from rollouts.scheduler.commands import DrawTask, Emit
from rollouts.scheduler.config import SchedulerSpec
from rollouts.scheduler.curriculum import TaskRecord
from rollouts.scheduler.evaluation import Evaluation, EvaluationScore
from rollouts.scheduler.events import TaskDrawn, TaskMissed
from rollouts.scheduler.sources import Source, next_source
from rollouts.scheduler.work import Group


class Draw(Struct):
    source: int
    index: int
    members: tuple[int, ...]


class Intake(Struct):
    sources: dict[int, Source]
    """The training sources, by their number among all sources."""
    evaluation: Evaluation | None = None
    draws: dict[int, Draw] = {}
    """The tasks that have been requested and have not arrived, by group."""
    drawn: list[Group] = []
    """Groups that have their task, and wait for an engine."""
    groups: int = 0
    trajectories: int = 0

    @staticmethod
    def of(spec: SchedulerSpec) -> "Intake":
        sources = {}
        for number, source in enumerate(spec.sources):
            if not source.eval:
                tasks: dict[str, TaskRecord] | None = {} if spec.curriculum.enabled else None
                sources[number] = Source(source.weight, source.distilled, tasks=tasks)
        return Intake(sources)

    def draw_for_training(self, size: int, emit: Emit) -> None:
        number = next_source(self.sources, size)
        source = self.sources[number]
        source.admitted += size
        source.cursor += 1
        reason = "there is room, and its source is next by weight"
        self._draw(number, source.cursor - 1, size, reason, emit)

    def begin_evaluation(self, spec: SchedulerSpec, version: int) -> None:
        scores = {
            n: EvaluationScore(each.tasks or 0) for n, each in enumerate(spec.sources) if each.eval
        }
        self.evaluation = Evaluation(version, scores)

    def draw_for_evaluation(self, size: int, limit: int, emit: Emit) -> None:
        """Keep up to `limit` trajectories running, and end the evaluation after its last."""
        if evaluation := self.evaluation:
            while evaluation.active < limit and (task := evaluation.next_task()):
                evaluation.active += size
                self._draw(*task, size, f"version {evaluation.version} is evaluated", emit)
            if not evaluation.active:
                evaluation.report(emit)
                self.evaluation = None

    def draw_again(self, emit: Emit) -> None:
        for group, draw in self.draws.items():
            emit(DrawTask(group, draw.source, draw.index, "it had not arrived as the run stopped"))

    def receive(self, event: TaskDrawn, spec: SchedulerSpec, emit: Emit) -> None:
        draw = self.draws.get(event.group)
        if draw is None or draw.index != event.index:
            return
        source = self.sources.get(draw.source)
        record = source.tasks.get(event.task_id) if source and source.tasks else None
        if source and record and not record.take_turn():
            draw.index, source.cursor = source.cursor, source.cursor + 1
            reason = (
                f"the curriculum passed over {event.task_id}, with {sum(record.passes)} passes "
                f"in its last {len(record.passes)} trajectories"
            )
            emit(DrawTask(event.group, draw.source, draw.index, reason))
            return
        self.accept(event, spec)

    def draw_elsewhere(self, event: TaskMissed, emit: Emit) -> None:
        """The source that missed still counts as admitted, so it has no turns to make up later."""
        draw = self.draws.get(event.group)
        others = {each: self.sources[each] for each in event.others if each in self.sources}
        if draw is None or draw.index != event.index or not others:
            return
        draw.source = next_source(others, len(draw.members))
        source = others[draw.source]
        source.admitted += len(draw.members)
        draw.index, source.cursor = source.cursor, source.cursor + 1
        emit(DrawTask(event.group, draw.source, draw.index, "its first source had no task ready"))

    def accept(self, event: TaskDrawn, spec: SchedulerSpec) -> None:
        """Makes a group of the draw, to wait for an engine."""
        draw = self.draws.pop(event.group)
        source = self.sources.get(draw.source)
        group = Group(
            id=event.group,
            source=draw.source,
            task=event.task_id,
            members=draw.members,
            is_eval=source is None,
            is_distilled=source is not None and source.is_distilled,
            is_judged=spec.sources[draw.source].judged,
            prior=source.mean_reward if source else 0.0,
            follows_mean=bool(source and source.has_new_reward and not source.rewarded),
        )
        self.drawn.append(group)

    def record(self, group: Group, reward: float | None, pass_reward: float) -> None:
        """Records the reward of a member of `group`. None means that the member failed."""
        if group.is_eval and self.evaluation:
            self.evaluation.record(group.source, reward)
        elif reward is not None:
            source = self.sources[group.source]
            if group.follows_mean:  # the first new reward has nothing to be compared with
                group.prior = source.mean_reward if source.rewarded else reward
            source.record(reward)
            if source.tasks is not None:
                source.tasks.setdefault(group.task, TaskRecord()).record(reward >= pass_reward)

    def add_draw(self, source: int, index: int, size: int) -> None:
        """Gives the next group, and its members, their ids."""
        members = tuple(range(self.trajectories, self.trajectories + size))
        self.draws[self.groups] = Draw(source, index, members)
        self.groups += 1
        self.trajectories += size

    def _draw(self, source: int, index: int, size: int, reason: str, emit: Emit) -> None:
        emit(DrawTask(self.groups, source, index, reason))
        self.add_draw(source, index, size)
