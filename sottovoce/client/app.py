"""The ClientApp: Flower's messages in, a site's noised arrays and declared constants out."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from sottovoce.client import SITE_LOG
from sottovoce.errors import SottovoceError
from sottovoce.protocol.messages import (
    CONSTANTS,
    PACKED,
    Arrays,
    Refusal,
    RefusedError,
    RoundRequest,
    packed,
    unpacked,
)

if TYPE_CHECKING:  # a worker with no approved study never loads torch
    from sottovoce.client.site import Site

Constant = TypeVar("Constant", str, int)


def client_app(site_of: Callable[[Context], "Site"], *, mods: Sequence[Mod] = ()) -> ClientApp:
    """Return the app for the site that each node's context stands for."""
    app = ClientApp(mods=list(mods))

    @app.query()
    def declare(message: Message, context: Context) -> Message:
        def content() -> RecordDict:
            site = site_of(context)
            card = site.declare()
            declared = ConfigRecord({"name": card.name, "size": card.size, "tasks": list(card.tasks)})
            if keys := site.keys():
                declared["key"] = keys.key
                declared["peers"] = list(keys.peers)
            return RecordDict({CONSTANTS: declared})

        return _reply(message, content)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        def content() -> RecordDict:
            request = RoundRequest(
                study=_constant(message, "study", str),
                part=_constant(message, "part", int),
                round=_constant(message, "round", int),
                weights=_weights(message),
                roster=_roster(message),
            )
            return _record(site_of(context).answer(request))

        return _reply(message, content)

    return app


def _reply(message: Message, content: Callable[[], RecordDict]) -> Message:
    """Return the content or a fixed code. Flower would send an error's text, which can name a patient."""
    refusal = Refusal.SITE_ERROR
    try:
        return Message(content(), reply_to=message)
    except SottovoceError as error:
        refusal = error.refusal if isinstance(error, RefusedError) else refusal
        if refusal is not Refusal.PREPARING:
            SITE_LOG.warning("A request was refused. %s", error)
    except Exception:
        SITE_LOG.exception("A round failed")
    return Message(Error(int(refusal), refusal.name), reply_to=message)


def _record(arrays: Arrays) -> RecordDict:
    return RecordDict({CONSTANTS: ConfigRecord({PACKED: packed(arrays)})})


def _constant(message: Message, name: str, kind: type[Constant]) -> Constant:
    record = message.content.config_records.get(CONSTANTS)
    value = record.get(name) if record else None
    if isinstance(value, bool) or not isinstance(value, kind):
        raise RefusedError(Refusal.MALFORMED, f"The request is malformed: it has no usable {name}.")
    return value


def _roster(message: Message) -> tuple[str, ...]:
    keys = message.content.config_records[CONSTANTS].get("roster", [])
    if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
        raise RefusedError(Refusal.MALFORMED, "The request is malformed: it has no usable roster.")
    return tuple(map(str, keys))


def _weights(message: Message) -> Arrays:
    try:
        return unpacked(message.content.config_records[CONSTANTS][PACKED])
    except Exception as error:  # the reader fails in many ways
        raise RefusedError(
            Refusal.MALFORMED, "The request is malformed: its arrays cannot be read."
        ) from error
