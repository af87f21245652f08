"""Deliberate faults, each put into the core's own source, and the promise that catches it."""

import inspect
import re
import textwrap

import pytest
from hypothesis import Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from rollouts.scheduler.admission import Admission
from rollouts.scheduler.batches import PendingBatch
from rollouts.scheduler.core import Scheduler
from rollouts.scheduler.dispatch import Dispatch
from rollouts.scheduler.fleet import Fleet
from rollouts.scheduler.policies import Rollover
from rollouts.scheduler.work import Work
from rollouts.testing import SchedulerMachine

MUTANTS = {
    "a member is in its own baseline": (
        Work._release,
        ("others_of(each.id,", "others_of(-1,"),
        "frozen leave-one-out baseline",
    ),
    "stragglers join the frozen set": (
        Work.finish,
        ("not None:\n", "not None:\n        group.frozen[trajectory.id] = reward\n"),
        "a frozen set never changes",
    ),
    "a set waits for its first finisher": (
        Work.overdue,
        ("self.unfrozen[version]]", "self.unfrozen[version] if self.groups[number].held]"),
        "released as its group freezes|is dropped|is settled|a frozen set never changes",
    ),
    "a failure counts as a reward of zero": (
        Scheduler._fail,
        ("self._work.fail(trajectory, reason,", "self._work.finish(trajectory, 0.0,"),
        "is failed|is settled|valid reward|baseline|complete or overdue",
    ),
    "groups are split a version late": (
        Rollover.next_batch,
        ("version - config.overdue_age", "version - config.overdue_age - 1"),
        "released as its group freezes|is settled|no update passes|grows late",
    ),
    "a batch stays ready": (
        Rollover.next_batch,
        ("work.take(config.batch_size, cutoff)", "[each[-1] for each in work.ready]"),
        "trained twice|one outcome",
    ),
    "ready work beyond a batch is lost": (
        Work.take,
        ("return batch", "self.ready.clear(); return batch"),
        "trained first|grows late|all admitted work ends",
    ),
    "the newest work is trained first": (
        Work._make_ready,
        ("min(trajectory.by_version, default=0)", "max(trajectory.by_version, default=0)"),
        "trained first|grows late",
    ),
    "dropped work is not counted": (
        Work.settle,
        ("self.ledger.settle(outcome)", "outcome == 'dropped' or self.ledger.settle(outcome)"),
        "the ledger balances",
    ),
    "max_staleness is one too lax": (
        PendingBatch.update,
        ("oldest_trainable(self.version)", "oldest_trainable(self.version - 1)"),
        "past max_staleness",
    ),
    "a superseded attempt is believed": (
        Scheduler.is_current,
        (" and running.attempt == attempt", ""),
        "late event changes nothing",
    ),
    "a retry keeps its old tokens": (
        Work.discard_tokens,
        ("trajectory.tokens = ", ""),
        "counted once|has a signal|trained first|complete or overdue|as its group freezes"
        r"|grows late|trajectory \d+ is pending",
    ),
    "an old update's reply ends the next one": (
        Scheduler._apply,
        (" and event.version == state.version + 1", ""),
        "late event changes nothing",
    ),
    "work goes to an engine that is loading": (
        Fleet.least_loaded,
        (" and engine.is_open", ""),
        "newest version",
    ),
    "a lost engine's work is left there": (
        Dispatch.rescue,
        ("is not None:", "is None and False:"),
        "never waits|all admitted work ends",
    ),
    "admission ignores a stalled trainer": (
        Admission.places,
        (" - backlog)", ")"),
        "waits for the trainer is bounded",
    ),
    "an update does not wait for an evaluation": (
        Scheduler._decide,
        (" and not self._intake.evaluation:", ":"),
        "evaluated when that is due",
    ),
    "a resumed run forgets the tasks that it had asked for": (
        Scheduler._resume,
        ("self._intake.draw_again(self._emit)", "pass"),
        "never waits|all admitted work ends",
    ),
    "a resumed run forgets the update that it had begun": (
        Scheduler._resume,
        ("if state.batch:", "if False:"),
        "is made again",
    ),
    "a resumed run forgets the groups that were at the judge": (
        Scheduler._resume,
        ("self._work.judging.values()", "()"),
        "a whole group is judged",
    ),
    "a snapshot leaves out the policy": (
        Scheduler.snapshot,
        ("self._policy", "choose_policy(self._spec.schedule)"),
        "decides as the original does",
    ),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_the_properties_catch(name, monkeypatch):
    method, (old, new), promise = MUTANTS[name]
    source = textwrap.dedent(inspect.getsource(method))
    assert source.count(old) == 1, "the core has changed, so change this mutant with it"
    made = {}
    exec(source.replace(old, new), method.__globals__, made)
    monkeypatch.setattr(method, "__code__", made[method.__name__].__code__)
    # Hypothesis also draws constants from whatever modules are loaded, so the same seed can take
    # another path. The search ends at its first failure, and its limit is far above the usual need.
    search = settings(max_examples=10_000, stateful_step_count=30, phases=[Phase.generate])
    # That failure may be another consequence of the same fault, so a few seeds are tried.
    for number in range(6):
        machine = seed(number)(type("Mutated", (SchedulerMachine,), {}))
        with pytest.raises(Exception) as caught:
            run_state_machine_as_test(
                machine, settings=settings(search, report_multiple_bugs=False)
            )
        if re.search(f"broken promise: .*({promise})", str(caught.value)):
            return
    raise caught.value
