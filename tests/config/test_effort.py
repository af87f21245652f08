from math import isnan, nan

from rollouts.config.effort import Budgets, DomainBudgets, task_key, with_penalty
from rollouts.config.sources.common import SourceConfig

BUDGETS = Budgets({"d": DomainBudgets({task_key({"id": 0, "q": "a"}): 100.0}, typical=10.0)})
SOURCE = SourceConfig(domain="d", tau=(2.0, 0.29))


def test_a_budget_follows_the_whole_row_and_the_last_tau_goes_on():
    stages = [BUDGETS.tokens(SOURCE, '{"q": "a", "id": 0}', stage) for stage in range(3)]
    assert stages == [200, 29, 29]
    assert BUDGETS.tokens(SOURCE, '{"id": 0, "q": "another"}', 0) == 20


def test_only_a_valid_reward_past_the_budget_is_penalized():
    assert [with_penalty(0.5, tokens, 29) for tokens in (29, 30)] == [0.5, -1]
    assert with_penalty(0.5, 30, None) == 0.5 and isnan(with_penalty(nan, 30, 29))
