"""The key of an enrolled device's card: making it, getting it back after a restart, and lending it.

This is envelope encryption. A random data key encrypts the wearer's files. The card holds that key only under
a wrapping key, which the hub gives to an enrolled device and which no device stores. So once the hub has
revoked a device, its card cannot be read.
"""

import json
import os
import secrets
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from sottovoce.edge.encryption import KEY_BYTES, decrypt, encrypt
from sottovoce.edge.folder import Folder, LockedError
from sottovoce.edge.hub_client.enrolment import Enrolment, read_enrolment
from sottovoce.edge.records import read_record, write_record
from sottovoce.errors import SottovoceError
from sottovoce.storage.formats import DamagedError
from sottovoce.storage.migrations import device_store

_ASKING_SECONDS = 5


class WrappedKey(NamedTuple):
    """What ``key.json`` holds: the data key, encrypted under the hub's key for one device of one wearer."""

    wearer: str
    device: str
    wrapped: str


def read_wrapped_key(folder: Folder) -> WrappedKey | None:
    """Return the card's wrapped key. A damaged one counts as none, because nothing can unwrap it."""
    try:
        return WrappedKey(**read_record(folder.key_file))
    except (DamagedError, TypeError):
        return None


def unlock(folder: Folder) -> None:
    """Give an encrypted folder its key, from the running loop or else from the hub. Nothing is written.

    Raises:
        LockedError: If neither gives it.
    """
    if not folder.locked:
        return
    folder.key = _key_from_loop(folder)
    if folder.key:
        return
    try:
        enrolment = read_enrolment(folder.path)
        if enrolment is None:
            raise SottovoceError("It is not enrolled. Run `sottovoce edge enroll`.")
        unwrap_key(folder, enrolment)
    except SottovoceError as error:
        raise LockedError(folder, error) from error


def unwrap_key(folder: Folder, enrolment: Enrolment) -> None:
    """Give a folder its key, with the help of an enrolment's hub."""
    stored = read_wrapped_key(folder)
    if stored is None:
        raise SottovoceError(f"{folder.key_file}: is damaged. `sottovoce edge run` makes a new key.")
    _, wrapping_key = _wrapping_key(enrolment, stored.device)
    try:
        folder.key = decrypt(wrapping_key, stored.wrapped.encode(), folder.key_file)
    except ValueError as error:
        raise SottovoceError("The hub's key does not fit this card. Run `sottovoce edge forget`.") from error


def store_key(folder: Folder, enrolment: Enrolment) -> None:
    """Store the folder's data key, or a new one if it has none, under the hub's key for an enrolment."""
    key = folder.key or secrets.token_bytes(KEY_BYTES)
    wearer, wrapping_key = _wrapping_key(enrolment, enrolment.device)
    stored = WrappedKey(wearer, enrolment.device, encrypt(wrapping_key, key).decode())
    write_record(folder.key_file, stored._asdict())
    folder.key = key


def protect(folder: Folder) -> None:
    """Unlock a folder and, if it is enrolled, encrypt whatever it still holds in the clear.

    The caller must have claimed the folder. After any failure, it can be called again.
    """
    if read_wrapped_key(folder) is None and (enrolment := read_enrolment(folder.path)):
        store_key(folder, enrolment)
    unlock(folder)
    if folder.key:
        device_store.encrypt_in_place(folder.path, folder.stored_form)


def unlock_for_onboarding(folder: Folder) -> None:
    """Unlock a folder. Raise if it is enrolled and cannot be encrypted, so no new profile is in the clear."""
    if not folder.path.is_dir():
        return
    with folder.claimed(0) as alone:
        if alone:
            protect(folder)
    unlock(folder)
    if folder.key is None and read_enrolment(folder.path):
        raise SottovoceError(
            f"{folder.path}: is not encrypted yet. Check that the hub answers, and restart the loop."
        )


@contextmanager
def key_lent(folder: Folder) -> Iterator[None]:
    """Meanwhile, give the folder's key to its owner's commands, so that they work while the hub is down."""

    def answer_callers() -> None:
        with suppress(OSError):  # the socket was shut down
            while True:
                caller, _ = listener.accept()
                with caller, suppress(OSError):
                    if folder.key and _is_owner(folder, caller):
                        caller.sendall(folder.key)

    with socket.socket(socket.AF_UNIX) as listener:
        with suppress(OSError):  # if another program has the name, commands ask the hub instead
            listener.bind(_socket_name(folder))
            listener.listen()
            threading.Thread(target=answer_callers, name="key", daemon=True).start()
        try:
            yield
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def _key_from_loop(folder: Folder) -> bytes | None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as loop:
        loop.settimeout(_ASKING_SECONDS)
        loop.connect(_socket_name(folder))
        if _is_owner(folder, loop):
            return loop.recv(KEY_BYTES) or None
    return None


def _socket_name(folder: Folder) -> str:
    return f"\0{folder.unique_name}"  # an abstract socket, which needs no room on the card


def _is_owner(folder: Folder, peer: socket.socket) -> bool:
    """Say whether the process at the other end of a socket is root's, or that of the folder's owner."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    _, user, _ = struct.unpack("iII", credentials)
    return user in (0, os.geteuid(), folder.path.stat().st_uid)


def _wrapping_key(enrolment: Enrolment, device: str) -> tuple[str, bytes]:
    """Ask the hub for the wrapping key of one of the wearer's devices. Return their id, and the key."""
    from sottovoce.edge.hub_client.connection import connect
    from sottovoce.protocol.device_calls import Call

    with connect(enrolment) as hub:
        answer = hub.ask(Call.KEY, device.encode())
    try:
        fields = json.loads(answer)
        return str(fields["wearer"]), bytes.fromhex(fields["key"])
    except (ValueError, KeyError, TypeError) as error:
        raise SottovoceError("The hub's answer cannot be read. Tell its operator.") from error
