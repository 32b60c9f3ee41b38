import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from sottovoce.audio import workers
from sottovoce.audio.features import extract, extract_many
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.sources import AudioFile
from sottovoce.errors import SottovoceError, UnusableAudioError
from tests.support.audio import python, speech, write

JOBS = """
import atexit, os, pathlib, sys, time

def describe(_):
    return os.environ.get("OPENBLAS_NUM_THREADS"), "torch" in sys.modules

def end_slowly(number):
    atexit.register(lambda: (pathlib.Path("ending").touch(), time.sleep(1)))
    return number

def work_slowly(name):
    if name == "first":
        return time.sleep(0.01)
    os.write(2, b"%d\\n" % os.getpid())
    time.sleep(60)
"""
EAGER = """
import os, pathlib, jobs
from sottovoce.audio import workers
os.environ["SOTTOVOCE_WORKERS"] = "2"
workers._TRIAL_SECONDS = workers._WORTH_WORKERS_SECONDS = workers._BATCH_SECONDS = 0
"""


@pytest.fixture
def eager(monkeypatch):
    """Move to workers after the first item."""
    monkeypatch.setenv("SOTTOVOCE_WORKERS", "2")
    monkeypatch.setattr(workers, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(workers, "_WORTH_WORKERS_SECONDS", 0)


def script(tmp_path, text):
    (tmp_path / "jobs.py").write_text(JOBS)
    (tmp_path / "script.py").write_text(EAGER + text)
    return python(tmp_path / "script.py", cwd=tmp_path, start_new_session=True)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_little_work_stays_in_this_process():
    assert set(workers.parallel_map(lambda _: os.getpid(), range(100))) == {os.getpid()}


@pytest.mark.slow
def test_workers_give_the_same_features_in_order(tmp_path, eager):
    sources = [AudioFile(write(tmp_path / f"{n}.wav", speech(0.5 + n / 10))) for n in range(5)]
    *results, missing = extract_many([*sources, AudioFile(tmp_path / "missing.wav")], FrontEnd())
    assert isinstance(missing, UnusableAudioError)
    for source, result in zip(sources, results, strict=True):
        np.testing.assert_array_equal(result.frames, extract(source, FrontEnd()).frames)


def test_order_holds_over_many_batches_and_an_error_reaches_the_caller(eager):
    assert list(workers._map_in_workers(int, [*map(str, range(100))], count=2, cost=1)) == list(range(100))
    with pytest.raises(ValueError, match="'x'"):
        list(workers.parallel_map(int, ["1", "2", "x"]))


def test_a_worker_that_dies_is_an_error_with_a_cure():
    with pytest.raises(SottovoceError, match="SOTTOVOCE_WORKERS=1"):
        list(workers._map_in_workers(os._exit, [1, 1], count=2, cost=1))


def test_a_bad_worker_count_is_refused(monkeypatch):
    monkeypatch.setenv("SOTTOVOCE_WORKERS", "0")
    with pytest.raises(SottovoceError, match="whole number"):
        list(workers.parallel_map(int, []))


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path):
    process = script(tmp_path, "print(list(workers.parallel_map(jobs.describe, range(3)))[1:])")
    assert process.communicate(timeout=60) == ("[('1', False), ('1', False)]\n", "")


@pytest.mark.slow
def test_work_that_arrives_while_an_idle_worker_ends_is_done_without_a_warning(tmp_path):
    process = script(
        tmp_path,
        """
workers._IDLE_SECONDS = 0.2
print(list(workers._map_in_workers(jobs.end_slowly, [1, 2], 2, 1)))
while not os.path.exists("ending"):
    jobs.time.sleep(0.01)
print(list(workers._map_in_workers(int, "3456", 2, 1)))
""",
    )
    assert process.communicate(timeout=60) == ("[1, 2]\n[3, 4, 5, 6]\n", "")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_workers_end_quietly_with_their_parent(tmp_path, ending):
    process = script(
        tmp_path,
        """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    list(workers.parallel_map(jobs.work_slowly, ["first", "a", "b"]))
except KeyboardInterrupt:
    pass
""",
    )
    pids = [int(process.stderr.readline()) for _ in range(2)]
    (os.killpg if ending == signal.SIGINT else os.kill)(process.pid, ending)  # Ctrl-C reaches the group
    assert "Traceback" not in process.communicate(timeout=20)[1]
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(is_running, pids))
