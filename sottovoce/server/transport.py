"""The coordinator's side of Flower's Message API: plain data in, plain data out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from sottovoce.errors import SottovoceError
from sottovoce.protocol.messages import (
    CONSTANTS,
    PACKED,
    Arrays,
    Refusal,
    RoundRequest,
    SiteCard,
    SiteKeys,
    packed,
    site_keys,
    unpacked,
)
from sottovoce.study.schema import Study

_LARGEST_SITE = 10**7
_EXPIRED = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE)


class Absence(str):
    """Why a site's reply is missing or unusable, with the site's own code if it gave one."""

    refusal: Refusal | None = None


class Transport:
    """Talks to the sites of one grid, by name."""

    def __init__(self, grid: Grid, deadline_seconds: float = 3600) -> None:
        self._grid = grid
        self._deadline_seconds = deadline_seconds
        self._nodes: Mapping[str, int] = {}
        self.keys: dict[str, SiteKeys] = {}  # as each site last declared them

    def roll_call(self, tasks: Sequence[str], warn: Callable[[str], None]) -> list[SiteCard]:
        """Ask every site what it declares. One that declines is left out, with a warning."""
        questions = {node: RecordDict() for node in self._grid.get_node_ids()}
        cards, nodes = [], {}
        replies = self._exchange(questions, MessageType.QUERY)
        for node in questions:
            if absence := _absence(replies.get(node)):
                warn(f"Node {node} takes no part: {absence}.")
                continue
            card = _card(replies[node], tasks)
            if card is None or card.name in nodes:
                raise SottovoceError(
                    f"Node {node} did not declare a name of its own, a size and known tasks."
                )
            nodes[card.name], self.keys[card.name] = node, _keys(replies[node])
            cards.append(card)
        if not cards:
            raise SottovoceError("No site takes part, so no model was made. Each site's own log says why.")
        self._nodes = nodes
        return sorted(cards, key=lambda card: card.name)

    def ask(self, sites: Sequence[str], request: RoundRequest) -> dict[str, Arrays | Absence]:
        """Return each site's arrays, or why there are none."""
        constants = self._constants(request.study)
        constants[PACKED] = packed(request.weights)
        constants["part"] = request.part
        constants["round"] = request.round
        if request.roster:
            constants["roster"] = list(request.roster)
        replies = self._to_sites(sites, RecordDict({CONSTANTS: constants}), MessageType.TRAIN)
        return {
            site: reply if isinstance(reply, Absence) else _arrays(reply) for site, reply in replies.items()
        }

    def _constants(self, study: str) -> ConfigRecord:
        return ConfigRecord({"study": study})

    def _to_sites(self, sites: Sequence[str], content: RecordDict, kind: str) -> dict[str, Message | Absence]:
        nodes = {site: self._nodes[site] for site in sites if site in self._nodes}
        replies = self._exchange(dict.fromkeys(nodes.values(), content), kind)
        answers = {site: _absence(replies.get(node)) or replies[node] for site, node in nodes.items()}
        return {site: answers.get(site, Absence("it is revoked or has never connected")) for site in sites}

    def _exchange(self, contents: Mapping[int, RecordDict], kind: str) -> dict[int, Message]:
        # A message dies with its deadline, so that a slow site does not pay for a round that has closed.
        messages = [
            Message(content, dst_node_id=node, message_type=kind, ttl=self._deadline_seconds)
            for node, content in contents.items()
        ]
        replies = self._grid.send_and_receive(messages, timeout=self._deadline_seconds)
        return {reply.metadata.src_node_id: reply for reply in replies}


class NetworkTransport(Transport):
    """Talks to enrolled sites, under the names that they were invited by.

    Every message names the model's tasks, since a site may have restarted since the last.
    """

    def __init__(self, grid: Grid, deadline_seconds: float, nodes: Callable[[], Mapping[str, int]]) -> None:
        super().__init__(grid, deadline_seconds)
        self._enrolled = nodes
        self.tasks: tuple[str, ...] = ()

    def cards(self, sites: Sequence[str], study: Study) -> dict[str, SiteCard | Absence]:
        """Have these sites get ready for a study, and return what each declares."""
        content = RecordDict({CONSTANTS: self._constants(study.digest())})
        cards: dict[str, SiteCard | Absence] = {}
        for site, reply in self._to_sites(sites, content, MessageType.QUERY).items():
            if isinstance(reply, Absence):
                cards[site] = reply
            elif card := _card(reply, study.task_names):
                cards[site], self.keys[site] = replace(card, name=site), _keys(reply)
            else:
                cards[site] = Absence("it did not declare a size and known tasks")
        return cards

    def _constants(self, study: str) -> ConfigRecord:
        return ConfigRecord({"study": study, "tasks": list(self.tasks)})

    def _to_sites(self, sites: Sequence[str], content: RecordDict, kind: str) -> dict[str, Message | Absence]:
        self._nodes = self._enrolled()
        return super()._to_sites(sites, content, kind)


def _card(reply: Message, allowed: Sequence[str]) -> SiteCard | None:
    declared = dict(reply.content.config_records.get(CONSTANTS, {}))
    name, size, tasks = (declared.get(key) for key in ("name", "size", "tasks"))
    if isinstance(name, str) and type(size) is int and 0 < size <= _LARGEST_SITE and isinstance(tasks, list):
        known = tuple(task for task in allowed if task in tasks)
        return SiteCard(name=name, size=size, tasks=known) if len(known) == len(tasks) else None
    return None


def _keys(reply: Message) -> SiteKeys:
    return site_keys(dict(reply.content.config_records[CONSTANTS]))


def _absence(reply: Message | None) -> Absence | None:
    """Only the code of an error is read: its text is the site's to write."""
    if reply is not None and not reply.has_error():
        return None
    if reply is None or reply.error.code in _EXPIRED:
        return Absence("it did not reply in time")
    if reply.error.code == ErrorCode.NODE_UNAVAILABLE:
        return Absence("it is offline")
    refusal = next((refusal for refusal in Refusal if refusal == reply.error.code), None)
    if refusal is Refusal.PREPARING:
        return Absence("it has approved the study, and is reading its recordings")
    absence = Absence(f"it gave no result ({refusal.name.lower().replace('_', ' ') if refusal else 'lost'})")
    absence.refusal = refusal
    return absence


def _arrays(reply: Message) -> Arrays | Absence:
    try:
        return unpacked(reply.content.config_records[CONSTANTS][PACKED])
    except Exception:  # the reader fails in many ways
        return Absence("its reply cannot be read")
