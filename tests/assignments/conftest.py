import pytest

from tests.assignments import working


@pytest.fixture
async def desk(tmp_path):
    async with working.desk(tmp_path) as made:
        yield made
