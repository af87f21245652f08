from rollouts.inference.kv.forecast import Forecast


def test_a_tool_call_is_due_from_just_before_its_last_duration_until_twice_that():
    forecast = Forecast()
    forecast.wait_began("a", 0)
    forecast.wait_ended("a", 10)
    forecast.wait_began("a", 20)
    forecast.wait_began("new", 25)
    assert [forecast.due(now) for now in (29, 29.6, 35, 41, 46)] == [
        [],
        ["a"],
        ["a", "new"],
        ["new"],
        [],
    ]
