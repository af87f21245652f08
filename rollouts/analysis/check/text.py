"""Formats the result of `rollover check` for the terminal."""

from rollouts.analysis.check.samples import Check, SourceCheck
from rollouts.base.terminal import printable, quoted

QUOTED_CHARACTERS = 200


def check_text(checked: Check) -> str:
    lines = [line for each in checked.sources for line in _lines(each)]
    lines += ["replies"] * bool(checked.episodes)
    for each in checked.episodes:
        reward = "no reward" if each.reward is None else f"reward {each.reward:g}"
        cut = f", {each.cut_turns} cut" * bool(each.cut_turns)
        last = "".join(e["content"] for e in each.messages[-2:-1])
        lines.append(
            f"  row {each.row:<7}{reward} after {each.turns} turn{'s' * (each.turns != 1)} "
            f"({each.stop_reason}{cut}), for {quoted(last)}"
            + "".join(f"; {name} {value:g}" for name, value in each.reward_parts.items())
        )
    return printable("\n".join(lines))


def _lines(source: SourceCheck) -> list[str]:
    count = "made as the run goes on" if source.tasks is None else f"{source.tasks:,}"
    lines = [f"{source.name}", f"  tasks      {count}"]
    for first in source.sample[:1]:
        lines += [f"  {each['role']:<11}{_quoted(each['content'])}" for each in first.messages]
        lines += [f"  answer     {_quoted(first.answer)}"] * (first.answer is not None)
    if rewards := [e.reference_reward for e in source.sample if e.reference_reward is not None]:
        earned = ", ".join(f"{each:g}" for each in rewards)
        lines.append(f"  rewards    {earned}, for the first tasks' own answers")
    lines += [f"  warning    {each}" for each in source.notices]
    for each in source.sample:
        if each.reference_reward is not None and each.reference_reward <= 0:
            lines.append(
                f"  warning    {each.id}: its own answer earns nothing, as in "
                f"{quoted(each.reference_reply or '')}. Is its form right?"
            )
        if each.empty_reward:
            lines.append(f"  warning    {each.id}: its tests pass when nothing has been done.")
    return lines


def _quoted(value: object) -> str:
    text = repr(value)
    return text[:QUOTED_CHARACTERS] + "..." * (len(text) > QUOTED_CHARACTERS)
