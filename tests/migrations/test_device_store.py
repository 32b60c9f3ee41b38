"""Device folders that the releases stored."""

import json

import pytest

from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History
from sottovoce.edge.status import overview
from tests.support.released import rig


@pytest.mark.parametrize("release", rig.RELEASES)
def test_every_minute_and_the_status_are_read_and_no_file_is_rewritten(tmp_path, release):
    folder = Folder(rig.unpack_stored(tmp_path, release) / "device")
    files = {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}
    lines = [json.loads(line) for line in (folder.history / "000001.jsonl").read_text().splitlines()]
    history = History(folder)
    assert [(one.time, one.scores) for one in history.minutes()] == [
        (one["time"], one["scores"]) for one in lines
    ]
    seen = overview(folder)
    assert (history.damaged_lines, seen["problems"], seen["onboarded"]) == (0, [], True)
    assert seen["hub"]["last_contact"] and len(lines) > 1
    assert files == {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}
