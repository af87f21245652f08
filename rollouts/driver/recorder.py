"""Keeps the stored trajectories, and the counts about them, in step with the run."""

import zlib
from collections.abc import Mapping

from msgspec.structs import replace

from rollouts.agent.reports import PieceAdded
from rollouts.config.schema import Config
from rollouts.driver.breakdowns import count_in
from rollouts.driver.evaluations import count_sample, evaluation_of
from rollouts.driver.learning_counts import count_turn
from rollouts.scheduler import commands, events
from rollouts.scheduler.ledger import Outcome
from rollouts.scheduler.work import LiveTrajectory
from rollouts.store.breakdown import Breakdown
from rollouts.store.records import Reward, Status, TrajectoryRecord
from rollouts.store.tables import Edit, key
from rollouts.types.pieces import Branched, Prompted, Sampled, Stepped


def record_piece(edit: Edit, report: PieceAdded, status: Status) -> None:
    piece = report.piece
    if isinstance(piece, Prompted | Branched | Sampled | Stepped):
        piece = replace(piece, at_s=status.elapsed_s)
    edit.put("pieces", key(report.trajectory, report.index), piece)
    if report.env_snapshot is not None:
        edit.put("env_snapshots", key(report.trajectory), report.env_snapshot)
    if report.workspace:
        if report.workspace.is_whole:
            edit.delete_workspace(report.trajectory)
        edit.put("env_snapshots", key(report.trajectory, report.index), report.workspace.data)
    if isinstance(piece, Sampled):
        status.sampled_tokens += len(piece.token_ids)
    elif isinstance(piece, Stepped):
        is_graded = piece.states_answer is not None or piece.grading
        owner = edit.group(edit.trajectory(report.trajectory).group) if is_graded else None
        count_turn(status, piece, owner)
    elif isinstance(piece, Prompted):
        number = edit.trajectory(report.trajectory).group
        group, checksum = edit.group(number), zlib.crc32(piece.text.encode())
        if checksum not in group.prompts:
            status.unlike_groups += len(group.prompts) == 1
            group.prompts.add(checksum)
            edit.put("groups", key(number), group)


def record_finish(
    edit: Edit, event: events.TrajectoryFinished, trajectory: LiveTrajectory, status: Status
) -> None:
    ended = Breakdown(1, trajectory.tokens, event.turns, {event.stop_reason: 1})
    count_in(status, edit.group(trajectory.group), ended)
    _change(edit, event.trajectory, stop_reason=event.stop_reason, ended_s=status.elapsed_s)
    status.stop_reasons[event.stop_reason] = status.stop_reasons.get(event.stop_reason, 0) + 1


def record_reward(
    edit: Edit, trajectory: int, reward: float, given: Reward, code: str | None
) -> None:
    """`reward` is what is trained on: `given`, or the penalty that has taken its place."""
    _change(
        edit,
        trajectory,
        reward=reward,
        raw_reward=None if given.value == reward else given.value,
        judgement=given.judgement,
        reward_code=code,
        by_functions=given.by_functions,
        function_parts=given.function_parts,
    )


def record_teacher_logprobs(edit: Edit, teacher_logprobs: Mapping[int, bytes]) -> None:
    for trajectory, logprobs in teacher_logprobs.items():
        _change(edit, trajectory, teacher_logprobs=logprobs)


def record_command(edit: Edit, command: commands.Command, config: Config, status: Status) -> None:
    schedule = config.schedule
    match command:
        case commands.StartTrajectory():
            _start(edit, command, status.elapsed_s)
        case commands.ReleaseTrajectory():
            _change(
                edit,
                command.trajectory,
                baseline=command.baseline,
                advantage=command.advantage,
                in_baseline=command.in_baseline,
            )
        case commands.RecordEvaluation():
            status.evaluations.append(evaluation_of(command, config, status))
        case commands.SettleTrajectory():
            _settle(edit, command, config, status)
            if command.trained_at is not None and schedule.max_staleness is not None:
                oldest = schedule.oldest_trainable(command.trained_at)
                status.masked_tokens += sum(
                    len(piece.token_ids)
                    for piece in edit.pieces(command.trajectory)
                    if isinstance(piece, Sampled) and piece.version < oldest
                )


def _start(edit: Edit, command: commands.StartTrajectory, now_s: float) -> None:
    if command.keeps_turns:
        _change(edit, command.trajectory, attempt=command.attempt)
        return
    if command.attempt == 1:
        group = edit.group(command.group)
        group.members.append(command.trajectory)
        edit.put("groups", key(command.group), group)
    else:
        edit.delete_attempt(command.trajectory)
    record = TrajectoryRecord(group=command.group, attempt=command.attempt, started_s=now_s)
    edit.put("trajectories", key(command.trajectory), record)


def _settle(edit: Edit, command: commands.SettleTrajectory, config: Config, status: Status) -> None:
    record = edit.trajectory(command.trajectory)
    record.outcome, record.trained_at = command.outcome, command.trained_at
    record.ended_s = record.ended_s or status.elapsed_s
    if command.outcome is Outcome.FAILED:
        record.reward, record.raw_reward, record.stop_reason = None, None, command.reason
    elif record.stop_reason is None:
        record.stop_reason = command.reason
    if command.outcome in (Outcome.FAILED, Outcome.COLLECTED):
        if (group := edit.group(record.group)).is_eval or config.is_collecting:
            count_sample(status, config, group.source_name, record.group, record.reward)
        if command.outcome is Outcome.FAILED:
            count_in(status, group, Breakdown(stop_reasons={"failed": 1}))
    if record.reward is not None and command.outcome is not Outcome.COLLECTED:
        status.signs.unplotted_count += 1
        status.signs.unplotted_reward += record.reward
    if command.outcome is Outcome.TRAINED and command.trained_at is not None:
        record.oldest_in_loss = config.schedule.oldest_trainable(command.trained_at)
        record.max_context = status.max_context
    edit.put("trajectories", key(command.trajectory), record)


def _change(edit: Edit, trajectory: int, **changes: object) -> None:
    edit.put("trajectories", key(trajectory), replace(edit.trajectory(trajectory), **changes))
