"""What `resume` refuses, on a real stored run."""

import pytest

from rollouts.base.errors import InputError
from rollouts.config.file import load_config
from rollouts.driver.preparation import prepare_resumption, prepare_start
from rollouts.store.claims import claim_existing, claim_new
from rollouts.store.run_dir import RunDir


@pytest.mark.parametrize(
    "pattern", ["checkpoints/v0/*", "checkpoints/v[1-9]/*.safetensors", "optimizer/*/*", "traj*/*"]
)
def test_a_run_with_a_damaged_file_is_not_resumed(stored, pattern):
    for file in stored.run_dir.glob(pattern):
        file.write_bytes(file.read_bytes()[:-4] + b"????")
    with pytest.raises(InputError, match="is missing or damaged"):
        prepare_resumption(RunDir(stored.run_dir), [])


def test_a_journal_that_is_older_than_the_run_s_files_is_not_resumed(stored):
    (stored.run_dir / "checkpoints/v99").mkdir()
    with pytest.raises(InputError, match=r"is older than .*v99"):
        prepare_resumption(RunDir(stored.run_dir), [])


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        ("schedule.group_size=5", "schedule.group_size"),
        ("model.name=other/model", "model.name"),
        ("tasks.1.weight=2", "tasks.1.weight"),
        ('tasks=[{file="tasks.jsonl", env="chain_env.py:Chain"}]', "tasks.1.name"),
    ],
)
def test_a_setting_that_cannot_change_is_refused_by_name(stored, setting, key):
    with pytest.raises(InputError, match=f"{key} cannot change"):
        prepare_resumption(RunDir(stored.run_dir), [setting])


def test_a_setting_may_be_given_again_and_a_write_that_fell_short_is_no_damage(stored):
    with (stored.run_dir / "journal/data.mdb").open("ab") as file:
        file.write(bytes(2**20 + 100))
    assert prepare_resumption(RunDir(stored.run_dir), ["seed=0", "tasks.0.file=tasks.jsonl"])


def test_a_demo_that_moved_before_its_crawl_looks_for_its_graph_where_it_now_is(tmp_path):
    with claim_new(tmp_path / "old") as run_dir:
        run_dir.demo_config.write_text('[[tasks]]\ngraph = "graph"\n')
        prepare_start(run_dir, load_config(run_dir.demo_config), run_dir.path)
    with claim_existing((tmp_path / "old").rename(tmp_path / "new")) as run_dir:
        assert prepare_resumption(run_dir, []).config.tasks[0].graph == str(run_dir.demo_graph)
