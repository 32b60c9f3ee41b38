"""The coordinator's commands, with no service running."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from flwr.app import Error, Message, RecordDict
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from typer.main import get_command

from sottovoce.cli.main import app
from sottovoce.errors import SottovoceError
from sottovoce.net.pki.invitations import read_invitation
from sottovoce.server import submission
from sottovoce.server.grid import _reply_to
from sottovoce.server.roster import Roster
from sottovoce.server.service import listener
from sottovoce.server.study_queue import State, StudyQueue
from sottovoce.simulations.local_engine import InProcessGrid


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["init", "--host", "127.0.0.1"], "already exists"),
        (["status", "--server", "nowhere"], "is not a coordinator's folder"),
        (["renew", "--host", "https://a.example:1"], "without a scheme or a port"),
        (["invite", " "], "1 to 64 printable"),
        (["invite", "x" * 65], "1 to 64 printable"),
        (["revoke", "nobody"], "The sites are: none"),
        (["cancel", ""], "no open study"),
        (["submit"], "Run sottovoce server invite"),
        (["submit", "--deadline", "nan"], "must be a number"),
    ],
)
def test_bad_input_is_refused_with_a_cure(idle, command, said):
    with pytest.raises(SottovoceError, match=said):
        idle.run("server", *command)


def test_a_taken_port_and_a_newer_or_damaged_folder_are_refused(idle):
    with listener("127.0.0.1", idle.port), pytest.raises(SottovoceError, match="Cannot listen on"):
        idle.run("server", "start", "--listen", "127.0.0.1", "--status-port", 0)
    with idle.folder.database() as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(SottovoceError, match="Upgrade"):
        idle.run("server", "status")
    (idle.root / "coordinator" / "coordinator.sqlite").write_bytes(b"x" * 5000)
    with pytest.raises(SottovoceError, match="from a backup"):
        idle.run("server", "status")


def test_a_name_and_a_key_belong_to_one_site(idle):
    roster = Roster(idle.folder)

    def secret(*arguments):
        return read_invitation(idle.run("server", "invite", *arguments), "site").secret

    assert roster.enrol(secret("St  Mary"), "first") == "St Mary"
    with pytest.raises(SottovoceError, match="already joined"):
        secret("st mary")
    with pytest.raises(SottovoceError, match="another site's"):
        roster.enrol(secret("Other"), "first")
    replacement = secret("st mary", "--replace")
    assert roster.holder("first").active
    assert roster.enrol(replacement, "second") == "St Mary" and not roster.holder("first")
    roster.revoke("St Mary")
    with pytest.raises(SottovoceError, match="withdrawn"):
        roster.enrol(replacement, "second")
    secret("St Mary")
    assert not roster.holder("second")


def test_a_runner_cannot_overwrite_a_cancellation_or_newer_rules(idle):
    idle.run("server", "invite", "clinic")
    queue, study = StudyQueue(idle.folder), idle.write_study("one")
    idle.submit(study), idle.submit(idle.write_study("two"))
    stale = queue.next()
    idle.submit(study, "--deadline", 5)
    assert not queue.update(stale, state=State.FINISHED) and queue.next().rules.deadline_seconds == 5
    stale = queue.next()
    idle.run("server", "cancel", "one")
    assert not queue.update(stale, state=State.RUNNING) and queue.next().name == "two"
    assert "one (" in idle.run("server", "status")


def test_a_study_does_not_go_on_with_other_public_weights_or_start_too_large(idle, monkeypatch):
    idle.run("server", "invite", "clinic")
    queue = StudyQueue(idle.folder)
    idle.submit(idle.write_study("one"))
    job = queue.next()
    assert submission.study_of(idle.folder, job).name == "one"
    queue.update(job, offer=json.dumps(vars(job.offer) | {"public_weights": "0" * 64}))
    with pytest.raises(SottovoceError, match="have changed since"):
        submission.study_of(idle.folder, queue.next())
    monkeypatch.setattr(submission, "MAX_MESSAGE_BYTES", 1000)
    with pytest.raises(SottovoceError, match="Train fewer blocks"):
        idle.submit(idle.write_study("two", stage={"train": {"encoder": 1}}))


def test_a_reply_counts_as_from_whoever_was_asked_and_brings_no_text():
    InProcessGrid(None, 0)  # it gives this process the identity that a new message needs
    asked = Message(RecordDict(), 7, "train")
    forged = Message(Error(103, "words of its own"), reply_to=Message(RecordDict(), 8, "train"))
    contents = {id_: part.deflate() for id_, part in get_all_nested_objects(forged).items()}
    reply = _reply_to(asked, forged.object_id, contents)
    assert (reply.metadata.src_node_id, reply.error.code, reply.error.reason) == (7, 103, None)
    assert not _reply_to(asked, "root", {"root": b"rubbish"}).content


def test_only_the_runner_and_a_worker_with_a_study_load_torch():
    modules = ["cli.main", "net.supervision", "server.gateway", "server.link", "client.status"]
    modules += ["client.node", "client.worker", "client.deployed_app", "corpora.read"]
    code = f"import sys, {', '.join(f'sottovoce.{name}' for name in modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("role", ["server", "client"])
def test_the_systemd_units_run_real_commands(role):
    (unit,) = (Path(__file__).parents[2] / "deploy" / role).glob("*.service")
    (line,) = (line for line in unit.read_text().splitlines() if line.startswith("ExecStart="))
    _, group, name, *words = shlex.split(line)
    command = get_command(app).commands[group].commands[name]
    options = {option for parameter in command.params for option in parameter.opts}
    assert name == "start" and {word for word in words if word.startswith("--")} <= options


def test_a_secure_study_keeps_its_roster_and_hash_when_it_is_submitted_again(idle):
    study = idle.write_study("shared", privacy={"aggregation": "secure"})
    for name in ("a", "b"):
        idle.run("server", "invite", name)
    with pytest.raises(SottovoceError, match="needs 3 to 30 sites, and there are 2"):
        idle.submit(study)
    idle.run("server", "invite", "c")
    said = idle.run("server", "submit", study)
    assert "trusted epsilon 3.00 and no-trust epsilon" in said and "at most 1 other site colludes" in said
    idle.run("server", "invite", "d")
    assert idle.submit(study) == said.split()[-1]
    shown = idle.study(said.split()[-1])
    assert 4 < shown["epsilon"] < 4.47 and shown["trusted_epsilon"] == 3 and shown["assumption"] in said
