import pytest

from tests.envs.assignments import working


@pytest.fixture
async def caller(tmp_path):
    async with working.caller(tmp_path) as made:
        yield made
