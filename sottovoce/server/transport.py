"""The coordinator's side of Flower's Message API: plain data in, plain data out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from sottovoce.errors import SottovoceError
from sottovoce.protocol.flower import error_codes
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
from sottovoce.server.absence import OFFLINE, SILENT, Absence, refused
from sottovoce.study.schema import Study

_LARGEST_SITE = 10**7
_ROLL_CALL_SECONDS = 60  # a site answers one at once, even while it reads its recordings


@dataclass(frozen=True)
class Declaration:
    """A site's answer to a roll call."""

    card: SiteCard
    keys: SiteKeys


class Transport:
    """Talks to the sites of one grid, by name."""

    def __init__(self, grid: Grid, deadline_seconds: float = 3600) -> None:
        self._grid = grid
        self._deadline_seconds = deadline_seconds
        self._nodes: Mapping[str, int] = {}

    def roll_call(self, tasks: Sequence[str], warn: Callable[[str], None]) -> list[Declaration]:
        """Ask every node what it declares. One that declines is left out, with a warning."""
        nodes = list(self._grid.get_node_ids())
        replies = dict(self._exchange(nodes, RecordDict(), MessageType.QUERY, self._deadline_seconds))
        declarations = []
        names: dict[str, int] = {}
        for node in nodes:
            reply = replies[node]
            if isinstance(reply, Absence):
                warn(f"Node {node} takes no part: {reply}.")
                continue
            declaration = _declaration(reply, tasks)
            if declaration is None or declaration.card.name in names:
                raise SottovoceError(
                    f"Node {node} did not declare a name of its own, a size and known tasks."
                )
            names[declaration.card.name] = node
            declarations.append(declaration)
        if not declarations:
            raise SottovoceError("No site takes part, so no model was made. Each site's own log says why.")
        self._nodes = names
        return sorted(declarations, key=lambda declaration: declaration.card.name)

    def ask(self, sites: Sequence[str], request: RoundRequest) -> Iterator[tuple[str, Arrays | Absence]]:
        """Yield each site with its arrays, as they arrive, or with why there are none."""
        constants = self._constants(request.study)
        constants[PACKED] = packed(request.weights)
        constants["part"] = request.part
        constants["round"] = request.round
        if request.roster:
            constants["roster"] = list(request.roster)
        for site, reply in self._to_sites(sites, constants, MessageType.TRAIN, self._deadline_seconds):
            yield site, reply if isinstance(reply, Absence) else _arrays(reply)

    def _constants(self, study: str) -> ConfigRecord:
        return ConfigRecord({"study": study})

    def _site_nodes(self) -> Mapping[str, int]:
        return self._nodes

    def _to_sites(
        self, sites: Sequence[str], constants: ConfigRecord, kind: str, seconds: float
    ) -> Iterator[tuple[str, Message | Absence]]:
        nodes = self._site_nodes()
        names = {}
        for site in sites:
            if site in nodes:
                names[nodes[site]] = site
            else:
                yield site, OFFLINE
        for node, reply in self._exchange(list(names), RecordDict({CONSTANTS: constants}), kind, seconds):
            yield names[node], reply

    def _exchange(
        self, nodes: Sequence[int], content: RecordDict, kind: str, seconds: float
    ) -> Iterator[tuple[int, Message | Absence]]:
        """Yield each node once: with its reply as that arrives, or as silent when the time is up."""
        if not nodes:
            return
        # A message dies with its deadline, so that a slow site does not pay for a round that has closed.
        messages = [Message(content, dst_node_id=node, message_type=kind, ttl=seconds) for node in nodes]
        silent = list(nodes)
        for reply in self._grid.send_and_receive(messages, timeout=seconds):
            node = reply.metadata.src_node_id
            if node in silent:
                silent.remove(node)
                yield node, _absence(reply.error.code) if reply.has_error() else reply
        for node in silent:
            yield node, SILENT


class NetworkTransport(Transport):
    """Talks to enrolled sites, under the names that they were invited by.

    Every message names the model's ``tasks``, since a site may have restarted since the last.
    """

    def __init__(self, grid: Grid, deadline_seconds: float, nodes: Callable[[], Mapping[str, int]]) -> None:
        super().__init__(grid, deadline_seconds)
        self._enrolled = nodes
        self.tasks: tuple[str, ...] = ()

    def call(self, sites: Sequence[str], study: Study) -> Iterator[tuple[str, Declaration | Absence]]:
        """Have these sites get ready for a study. Yield each with what it declares, as that arrives."""
        seconds = min(self._deadline_seconds, _ROLL_CALL_SECONDS)
        for site, reply in self._to_sites(sites, self._constants(study.digest()), MessageType.QUERY, seconds):
            if isinstance(reply, Absence):
                yield site, reply
            elif declaration := _declaration(reply, study.task_names):
                yield site, replace(declaration, card=replace(declaration.card, name=site))
            else:
                yield site, Absence("it did not declare a size and known tasks")

    def _constants(self, study: str) -> ConfigRecord:
        return ConfigRecord({"study": study, "tasks": list(self.tasks)})

    def _site_nodes(self) -> Mapping[str, int]:
        return self._enrolled()


def _declaration(reply: Message, allowed_tasks: Sequence[str]) -> Declaration | None:
    """Return what a reply declares, or ``None`` if it is malformed."""
    declared = dict(reply.content.config_records.get(CONSTANTS, {}))
    name = declared.get("name")
    size = declared.get("size")
    tasks = declared.get("tasks")
    if not (isinstance(name, str) and isinstance(tasks, list)):
        return None
    if type(size) is not int or not 0 < size <= _LARGEST_SITE:
        return None
    known = tuple(task for task in allowed_tasks if task in tasks)
    if len(known) != len(tasks):
        return None
    return Declaration(SiteCard(name=name, size=size, tasks=known), site_keys(declared))


def _absence(code: int) -> Absence:
    """Explain an error by its code alone, since its text is the site's to write."""
    if code in error_codes.EXPIRED:
        return SILENT
    if code == error_codes.OFFLINE:
        return OFFLINE
    if code in tuple(Refusal):
        return refused(Refusal(code))
    return Absence("it gave no result (lost)")


def _arrays(reply: Message) -> Arrays | Absence:
    try:
        return unpacked(reply.content.config_records[CONSTANTS][PACKED])
    except Exception:  # the reader fails in many ways
        return Absence("its reply cannot be read")
