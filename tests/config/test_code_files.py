from rollouts.config import code_files as files


def test_the_code_and_its_small_neighbours_travel_and_nothing_crowds_out_the_code(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "MAX_FOLDERS", 4)
    monkeypatch.setattr(files, "MAX_DATA_FILE_BYTES", 5)
    sent = {"z/__init__.py", "z/y/__init__.py", "z/y/env.py", "z/y/a.txt", "top.py", "data/b"}
    kept = {".env", "a/pyvenv.cfg", "a/x.py", "b/journal/data.mdb", "big.bin", "far/c"}
    for name in sent | kept:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("123456" if name in ("big.bin", "top.py") else "")
    found = files.code_files(tmp_path / "z/y/env.py")
    assert sorted(str(each.relative_to(tmp_path)) for each in found) == sorted(sent)
