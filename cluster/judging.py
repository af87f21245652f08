"""Gets a finished group's rewards from the judge or from reward functions, and submits them."""

from collections.abc import Callable, Iterable, Sequence

from cluster.context import DriverContext
from rollouts.base.chat_api import KEY_VARIABLE
from rollouts.base.errors import InputError
from rollouts.config.sources.files import PromptSource
from rollouts.driver.judge_cases import case_of
from rollouts.rewards.functions import NO_VALUE, RewardFunctions
from rollouts.rewards.judge.judge import Judge, JudgeError
from rollouts.rewards.stored import finished, rewards_of
from rollouts.scheduler.commands import Command, JudgeGroup
from rollouts.scheduler.events import GroupJudged
from rollouts.store.records import Reward
from rollouts.types.pieces import Stepped
from rollouts.types.tasks import EnvError


class Judging:
    def __init__(
        self, context: DriverContext, dispatch: Callable[[Iterable[Command]], None]
    ) -> None:
        self._context, self._dispatch = context, dispatch
        self._judge = Judge(context.config)
        config = context.config
        self._functions = {
            n: RewardFunctions(e, config.env, context.code)
            for n, e in enumerate(config.tasks)
            if isinstance(e, PromptSource)
        }

    async def close(self) -> None:
        for each in self._functions.values():
            await each.close()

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
        try:
            rewards = await self._rewards(command)
        except (JudgeError, EnvError) as error:
            failure = f"no reward: {str(error).removeprefix('no reward: ')}"
            self._context.progress.warn(failure, f"g{command.group}")
            self._dispatch(coordinator.submit([GroupJudged(command.group, (), failure)]))
        else:
            self._dispatch(coordinator.group_judged(command.group, rewards, NO_VALUE))

    async def _rewards(self, command: JudgeGroup) -> Sequence[Reward | None]:
        config = self._context.config
        with self._context.coordinator.view() as view:
            source = config.tasks[number := view.group(command.group).source]
            case = case_of(view, config, command) if source.is_judged else None
            pieces = list(map(view.pieces, command.members))
        if case:
            return [Reward(*each) for each in await self._judge.judge(case)]
        if isinstance(source, PromptSource) and (members := finished(pieces)):
            return await rewards_of(members, source, self._functions[number])
        # The run was resumed without this source's functions, so the turns' rewards stand.
        return [Reward(sum(e.reward for e in own if isinstance(e, Stepped))) for own in pieces]
