"""The coordinator's commands, with no service running."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from sottovoce.cli.main import app
from sottovoce.errors import SottovoceError
from sottovoce.net.pki.invitations import read_invitation
from sottovoce.protocol.announcements import Announcement
from sottovoce.protocol.messages import SiteKeys
from sottovoce.server import submission
from sottovoce.server.registry import SiteRegistry
from sottovoce.server.service import listener
from sottovoce.server.site_states import SiteStates
from sottovoce.server.study_queue import StudyQueue, StudyState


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
        database.execute("PRAGMA user_version = 4")
    with pytest.raises(SottovoceError, match="Upgrade"):
        idle.run("server", "status")
    (idle.root / "coordinator" / "coordinator.sqlite").write_bytes(b"x" * 5000)
    with pytest.raises(SottovoceError, match="from a backup"):
        idle.run("server", "status")


def test_a_name_and_a_key_belong_to_one_site(idle):
    roster = SiteRegistry(idle.folder)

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
    assert not queue.update(stale, state=StudyState.FINISHED) and queue.next().rules.deadline_seconds == 5
    stale = queue.next()
    idle.run("server", "cancel", "one")
    assert not queue.update(stale, state=StudyState.RUNNING) and queue.next().name == "two"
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


@pytest.mark.slow
def test_only_the_runner_and_a_worker_with_a_study_load_torch():
    modules = ["cli.main", "net.supervision", "server.serving", "protocol.flower.superlink", "client.status"]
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


def test_sites_that_have_all_pinned_each_other_share_the_noise_with_a_quorum_of_three(idle):
    registry = SiteRegistry(idle.folder)
    keys = {name: name * 64 for name in "abc"}
    for name, key in keys.items():
        registry.enrol(registry.invite(name, hours=1).secret, name)
        peers = tuple(other for other in keys.values() if other != key)
        said = idle.invoke("server", "submit", idle.write_study(name, privacy={"aggregation": "auto"}))
        assert "share the noise" not in said.stdout
        announcement = Announcement(keys=SiteKeys(key=key, peers=peers))
        SiteStates(idle.folder).note_announcement(registry.holder(name), announcement)
    study = idle.write_study("shared", privacy={"aggregation": "auto"})
    assert "with a quorum of 3" in idle.run("server", "submit", study)
    assert "among at least 3 sites" in idle.invoke("server", "submit", study, "--quorum", 2).stderr
