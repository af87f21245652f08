"""Takes whole groups to the judge, and brings their rewards back."""

from collections.abc import Callable, Iterable

from cluster.context import Context
from rollouts.chat_api import KEY_VARIABLE
from rollouts.errors import InputError
from rollouts.judge.cases import case_of
from rollouts.judge.judge import Judge, JudgeError
from rollouts.scheduler.commands import Command, JudgeGroup
from rollouts.scheduler.events import GroupJudged


class Judging:
    def __init__(self, context: Context, dispatch: Callable[[Iterable[Command]], None]) -> None:
        self._context, self._dispatch = context, dispatch
        self._judge = Judge(context.config)

    async def check(self) -> None:
        if any(source.is_judged for source in self._context.config.tasks):
            try:
                await self._judge.check()
            except JudgeError as error:
                raise InputError(
                    f"{error}. Check judge.url, judge.model, judge.max_tokens and {KEY_VARIABLE}."
                ) from error

    async def judge(self, command: JudgeGroup) -> None:
        coordinator = self._context.coordinator
        with coordinator.view() as view:
            case = case_of(view, self._context.config, command)
        try:
            verdicts = await self._judge.judge(case)
        except JudgeError as error:
            failure = f"no reward: {error}"
            self._context.progress.warn(failure, f"g{command.group}")
            self._dispatch(coordinator.submit([GroupJudged(command.group, (), failure)]))
        else:
            self._dispatch(coordinator.group_judged(command.group, verdicts))
