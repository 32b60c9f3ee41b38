"""An invitation that mail has wrapped, in the released alphabet, where a line may begin with a hyphen."""

import textwrap

import pytest

from sottovoce.errors import SottovoceError
from sottovoce.net.pki import invitations
from sottovoce.net.pki.certificates import Authority
from tests.support.cli import sottovoce

BEFORE = {"site": [["site", "join"], ["doctor", "--invitation"]], "device": [["edge", "enroll"]]}
every_command = pytest.mark.parametrize(("kind", "command"), [(k, c) for k in BEFORE for c in BEFORE[k]])


def invitation(kind):
    authority = Authority.create("test").certificate
    return invitations.Invitation(kind=kind, host="127.0.0.1", port=1, authority=authority, secret="s")


def with_hyphens(kind, line):
    """Return an invitation as the release wrote it, and its lines, of which the second starts with this."""
    while True:
        text = (made := invitation(kind)).text().replace("+", "-")
        if (at := text.find(line, 30)) > 0:
            return made, [text[:at], text[at : at + 2], *textwrap.wrap(text[at + 2 :], 72)]


@pytest.fixture
def read(monkeypatch, tmp_path):
    """Return what a command makes of its invitation, and stop it there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOTTOVOCE_STATE", str(tmp_path / "state"))
    assert sottovoce("site", "init", "--cohort", "a", "--size", 10).status == 0
    seen = []

    def stop(*arguments, **options):
        seen.extend(given for given in arguments if isinstance(given, invitations.Invitation))
        raise SottovoceError("Stopped.")

    for name in ("client.connection.join", "client.connection.route_of", "edge.hub_client.joining.join"):
        monkeypatch.setattr(f"sottovoce.{name}", stop)
    return lambda *words: (sottovoce(*words), seen)


@every_command
@pytest.mark.parametrize("line", ["-", "--"])
def test_a_line_that_begins_with_a_hyphen_is_no_option(read, kind, command, line):
    made, lines = with_hyphens(kind, line)
    done, seen = read(*command, *lines)
    assert seen == [made], done.err


@every_command
def test_a_mistyped_option_after_an_invitation_is_still_named(read, kind, command):
    done, _ = read(*command, *with_hyphens(kind, "-")[1], "--consnt")
    assert done.status == 2 and "--consnt" in done.err


@every_command
def test_an_invitation_that_lost_its_last_line_is_called_cut_short(read, kind, command):
    done, _ = read(*command, *with_hyphens(kind, "-")[1][:-1])
    assert done.status == 1 and "cut short" in done.err


def test_a_new_invitation_has_no_hyphen_for_a_released_command_to_stumble_on():
    assert not any("-" in invitation("device").text() for _ in range(20))
