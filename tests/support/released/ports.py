"""Moves every address in a release's files to a port that is free now.

Where the release kept a checksum over a port, it is worked out again as the release did it. So these are
still files that the release could have written.
"""

import base64
import hashlib
import json
import re
import socket
import sqlite3
import zlib
from contextlib import ExitStack, closing

HOST = "127.0.0.1"
WEBHOOK_PORT_FILE = "webhook.port"


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def move_to_free_ports(root):
    gateway, devices, enrolment, staff, webhook = free_ports(5)
    for path in root.glob("*/coordinator.sqlite"):
        edit_coordinator(path, "UPDATE settings SET port = ?", gateway)
    for path in root.glob("*/connection.json"):
        connection = json.loads(path.read_bytes())  # its checksum leaves out the port
        path.write_text(json.dumps(connection | {"port": gateway}, indent=1))
    for path in root.glob("*/link/enrolment.json"):
        _move_enrolment(path, devices)
    _move_hub(root / "hub/hub.sqlite", (devices, enrolment, staff), webhook)
    _move_invitation(root / "site.invitation", gateway, {})
    _move_invitation(root / "device.invitation", enrolment, {"port": devices})
    (root / WEBHOOK_PORT_FILE).write_text(str(webhook))


def _version(database):
    return database.execute("PRAGMA user_version").fetchone()[0]


def edit_coordinator(path, statement, *values):
    """Change a coordinator's database, which today's code has not yet opened."""
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement, values)
        if _version(database) == 1:
            return
        tables = ("settings", "sites", "studies", "invitations")
        rows = [database.execute(f"SELECT * FROM {table}").fetchall() for table in tables]
        checksum = hashlib.sha256(ascii(rows).encode()).hexdigest()
        database.execute("UPDATE checksum SET sha256 = ?", (checksum,))


def _move_enrolment(path, port):
    enrolment = json.loads(path.read_bytes()) | {"port": port}
    if enrolment.pop("sha256", None):
        covered = json.dumps(enrolment, sort_keys=True).encode()
        enrolment["sha256"] = hashlib.sha256(covered).hexdigest()
    path.write_text(json.dumps(enrolment, indent=1))


def _move_hub(path, ports, webhook):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE address SET devices = ?, enrolment = ?, staff = ?", ports)
        if _version(database) == 1:
            return
        for channel, url in database.execute("SELECT id, url FROM channels").fetchall():
            moved = re.sub(r":\d+/", f":{webhook}/", url)
            database.execute("UPDATE channels SET url = ? WHERE id = ?", (moved, channel))
        for table in ("address", "channels"):
            for rowid, *values, _ in database.execute(f"SELECT rowid, * FROM {table}").fetchall():
                checksum = zlib.crc32(ascii(tuple(values)).encode())
                database.execute(f"UPDATE {table} SET crc = ? WHERE rowid = ?", (checksum, rowid))


def _move_invitation(path, port, new_terms):
    head, body = path.read_text().strip().rsplit(".", 1)
    facts, authority = zlib.decompress(base64.urlsafe_b64decode(body + "==")).split(b"\n", 1)
    host, _, secret, terms = json.loads(facts)
    facts = json.dumps([host, port, secret, terms | new_terms], separators=(",", ":")).encode()
    packed = zlib.compress(facts + b"\n" + authority, 9)
    body = base64.urlsafe_b64encode(packed).decode().rstrip("=")
    path.write_text(f"{head}.{body}\n")
