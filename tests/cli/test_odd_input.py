"""Odd hosts, homes and values on the command line."""

import pytest

from sottovoce.net.pki.certificates import Authority
from sottovoce.net.pki.invitations import Invitation, read_invitation
from tests.support.cli import sottovoce

pytestmark = pytest.mark.usefixtures("brief_attackers")

AUTHORITY = Authority.create("test").certificate


def test_a_host_may_have_brackets_and_must_be_one_that_can_be_called(tmp_path):
    assert "for [::1]:8443" in sottovoce("server", "init", "--host", "[::1]", "--server", tmp_path / "a").out
    for host in ("0.0.0.0", "::"):
        assert (
            "nobody can call" in sottovoce("server", "init", "--host", host, "--server", tmp_path / "b").err
        )


@pytest.mark.parametrize("after", ["", "R", "Re", "Reg", "Regards,\nIT"])
def test_an_invitation_may_be_saved_with_its_mail(tmp_path, after):
    made = Invitation(kind="site", host="127.0.0.1", port=1, authority=AUTHORITY, secret="s")
    (tmp_path / "mail.txt").write_text(
        f"Hello. Here is your Sottovoce invitation:\n\n{made.text()}\n\n{after}"
    )
    assert read_invitation(str(tmp_path / "mail.txt"), "site") == made


def test_a_home_that_cannot_be_written_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("SOTTOVOCE_STATE", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    assert (
        "SOTTOVOCE_STATE"
        in sottovoce("site", "init", "--cohort", "a", "--size", 9, "--site", tmp_path / "s").err
    )


def test_help_has_no_backslash_and_no_error_echoes_a_long_value(tmp_path):
    assert "[default" in (shown := sottovoce("simulate", "--help").out) and "\\" not in shown
    (tmp_path / "study.yaml").write_text(f"model: {{weights: {'x/' * 1500}}}")
    for arguments in (["--epsilon", "9" * 10**5 + "x"], [tmp_path / "study.yaml"]):
        done = sottovoce("plan", *arguments)
        assert done.status == 1 and len(done.err) < 1100
