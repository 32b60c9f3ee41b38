import sqlite3
import ssl
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from sottovoce.errors import SottovoceError
from sottovoce.net.pki.certificates import Authority, new_key, signing_request, validity
from sottovoce.net.pki.invitations import Invitation, InvitationBook, InvitationRefusedError, read_invitation
from sottovoce.net.web import Throttle

AUTHORITY = Authority.create("Test authority")
INVITATION = Invitation(
    kind="site",
    host="a.test",
    port=443,
    authority=AUTHORITY.certificate,
    secret="s3cret",
    terms={"name": "é"},
)


def handshake(folder, certificate, key, host):
    (folder / "both.pem").write_bytes(certificate + key)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(folder / "both.pem")
    client = ssl.create_default_context(cadata=AUTHORITY.certificate.decode())
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = [client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, server_side=True)]
    for end in ends:
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    ends[0].do_handshake()


def test_only_a_current_server_certificate_for_that_host_is_trusted(tmp_path):
    key, hosts = new_key(), ["a.test", "127.0.0.1"]
    good = AUTHORITY.issue_server(key, hosts, days=30)
    assert validity(good)[0] < datetime.now(UTC) < validity(good)[1]
    for host in hosts:
        handshake(tmp_path, good, key, host)
    for certificate, host in [
        (good, "b.test"),
        (AUTHORITY.issue_server(key, hosts, days=1, now=datetime.now(UTC) - timedelta(days=2)), "a.test"),
        (Authority.create("Test authority").issue_server(key, hosts, days=30), "a.test"),
        (AUTHORITY.issue_client(signing_request(key), "a.test", days=30), "a.test"),
    ]:
        with pytest.raises(ssl.SSLCertVerificationError):
            handshake(tmp_path, certificate, key, host)


def test_an_authority_is_saved_for_its_owner_and_damage_is_named(tmp_path):
    AUTHORITY.save(tmp_path)
    assert Authority.load(tmp_path) == AUTHORITY
    assert (tmp_path / "authority.key").stat().st_mode & 0o077 == 0
    (tmp_path / "authority.key").write_bytes(new_key())
    with pytest.raises(SottovoceError, match="Restore both"):
        Authority.load(tmp_path)


@pytest.mark.parametrize("host", ["https://a.test", "a.test:443", "", "a b"])
def test_a_url_is_not_a_host(host):
    with pytest.raises(SottovoceError, match="without a scheme"):
        AUTHORITY.issue_server(new_key(), [host], days=1)


def test_an_invitation_survives_mail_and_editors(tmp_path):
    text = INVITATION.text()
    wrapped = "\r\n> ".join(text[at : at + 70] for at in range(0, len(text), 70))
    (tmp_path / "saved.txt").write_text(wrapped + "\n", encoding="utf-16")
    for given in (text, f"\u201c{text}\u201d ", wrapped, str(tmp_path / "saved.txt")):
        assert read_invitation(given, "site") == INVITATION


@pytest.mark.parametrize(
    ("change", "kind", "cure"),
    [
        (lambda text: text[:-3], "site", "cut short"),
        (lambda text: text[:90] + text[91:], "site", "mistyped"),
        (lambda text: text[12:], "site", "lost its start"),
        (lambda text: text.replace(".1.", ".2.", 1), "site", "Upgrade"),
        (lambda text: text, "device", "site join"),
    ],
)
def test_a_wrong_invitation_names_the_cure_and_not_itself(change, kind, cure):
    with pytest.raises(SottovoceError, match=cure) as refusal:
        read_invitation(change(INVITATION.text()), kind)
    assert len(str(refusal.value)) < 120


def test_an_invitation_admits_one_key_until_it_expires():
    book = InvitationBook(database := sqlite3.connect(":memory:"))
    replaced, secret, late = (book.issue(guest, expires=10) for guest in ("a", "a", "b"))
    assert secret not in "".join(database.iterdump())
    assert book.redeem(secret, "key", now=1) == book.redeem(secret, "key", now=2) == "a"
    for shown, now, why in [(secret, 3, "already used"), (late, 10, "expired"), (replaced, 1, "unknown")]:
        with pytest.raises(InvitationRefusedError, match=why):
            book.redeem(shown, "other key", now=now)


def test_a_throttle_limits_one_caller_and_all_of_them():
    now = [0.0]
    throttle = Throttle(2, 60, lambda: now[0])
    assert [throttle.allows("a") for _ in range(3)] == [True, True, False]
    assert sum(throttle.allows(str(caller)) for caller in range(100)) == 38
    now[0] = 60
    assert throttle.allows("a")


def test_an_invitation_is_limited_as_a_file_and_once_unpacked(tmp_path):
    (tmp_path / "mail.txt").write_text(INVITATION.text() + " " * 200_000)
    with pytest.raises(SottovoceError, match=r"limit of 0\.2 MB"):
        read_invitation(str(tmp_path / "mail.txt"), "site")
    with pytest.raises(SottovoceError, match="mistyped"):
        read_invitation(replace(INVITATION, terms={"name": "x" * 200_000}).text(), "site")
