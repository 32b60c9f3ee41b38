"""Kills an update at each of its steps in turn. Run as a script, because it forks.

Arguments: a device's folder, the hub's, the steps to count (``files`` or ``lines``), and how many of them
lie between two kills. It prints the release that the device ran after each kill, or null where it had none.
"""

import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

from sottovoce.edge import records
from sottovoce.edge.hub_client import smoke_test
from sottovoce.edge.hub_client.updates import Updates
from sottovoce.hub.database import open_hub
from tests.support.hub import Device, failure_in_this_process

FILE_CALLS = {"open", "write", "replace", "unlink", "remove", "symlink"}
TRACED = (
    "edge/hub_client/",
    "edge/records.py",
    "storage/files.py",
    "ngclient/updater.py",
    "ngclient/fetcher.py",
    "shutil.py",
)


class Mirror:
    def __init__(self, folder):
        with open_hub(folder) as hub:
            self._files = dict(map(tuple, hub.rows("SELECT name, data FROM files")))

    def stream(self, call, name, seconds):
        yield self._files[name.decode()]


def die_at(step, steps):
    count = itertools.count()

    def reached():
        if next(count) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_call(frame, event, function):
        if event == "c_return" and function.__name__ in FILE_CALLS:
            reached()

    def on_line(frame, event, _):
        if event == "line":
            reached()
        return on_line if any(part in frame.f_code.co_filename for part in TRACED) else None

    sys.setprofile(on_call) if steps == "files" else sys.settrace(on_line)


def write_in_place(path, fields):
    with path.open("w") as file:
        json.dump({"version": 1} | fields, file)


def contents(state):
    """A temporary file's name is random, so it is left out."""
    files = [path for path in state.rglob("*") if path.is_file()]
    return sorted(
        ("" if path.name.startswith(("tmp", ".")) else path.name, path.read_bytes()) for path in files
    )


def main(original, hub, steps, stride, broken=None):
    smoke_test.failure_of, mirror, ran = failure_in_this_process, Mirror(Path(hub)), []
    if broken:
        records.write_record.__code__ = write_in_place.__code__
    device, before = Device(Path(original).with_name("killed")), None
    for step in itertools.count(0, int(stride)):
        shutil.rmtree(device.state, ignore_errors=True)
        shutil.copytree(original, device.state, symlinks=True)
        updates = Updates(device.state, device.enrolment)
        if not (child := os.fork()):
            die_at(step, steps)
            updates.catch_up(mirror)
            os._exit(0)
        if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
            assert status == 0
            break
        if (left := contents(device.state)) == before:  # the last kill left the very same files
            ran.append(ran[-1])
            continue
        before = left
        ran.append(device.runs() if device.numbers() else None)
        updates.catch_up(mirror)
        assert device.runs() == 2
        assert len(list(device.models.folder.iterdir())) == len(device.numbers())
    return ran


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
