"""What a site may send, field by field, and where a process listens."""

import json
from pathlib import Path

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2
from flwr.supercore.inflatable.inflatable_object import get_object_body

from sottovoce.protocol.messages import Refusal

HEADERS = {
    *("host", "accept", "accept-encoding", "connection", "user-agent", "content-type", "content-length"),
    *("flwr-public-key", "flwr-timestamp", "flwr-signature"),
    *("flwr-package-name", "flwr-package-version", "flwr-component-name"),
    "sottovoce-release",
}
_CALLS = {
    "activate-node": fleet_pb2.ActivateNodeRequest,
    "deactivate-node": fleet_pb2.DeactivateNodeRequest,
    "send-node-heartbeat": heartbeat_pb2.SendNodeHeartbeatRequest,
    "pull-messages": fleet_pb2.PullMessagesRequest,
    "pull-object": message_pb2.PullObjectRequest,
    "confirm-message-received": message_pb2.ConfirmMessageReceivedRequest,
    "push-messages": fleet_pb2.PushMessagesRequest,
    "push-object": message_pb2.PushObjectRequest,
}
_ENVELOPE = {
    *("public_key", "heartbeat_interval", "node_id", "run_id", "session_id", "created_at", "ttl"),
    *("object_id", "message_object_id", "message_id", "reply_to_message_id", "message_type"),
    *("src_node_id", "dst_node_id", "src_task_id", "dst_task_id", "code"),
}


def unexpected_in(path, body, blocks):
    """Return the fields of a request that are not allowed. Each block of arrays is added to ``blocks``."""
    if path in ("/v1/hello", "/v1/site") or path.startswith("/v1/weights/"):
        return {"body"} if body else set()
    if path == "/v1/enrol":
        return json.loads(body).keys() - {"secret"}
    if path == "/v1/announcement":
        return json.loads(body).keys() - {"key", "peers", "decisions", "can_work"}
    return _in_proto(_CALLS[path.removeprefix("/v1/fleet/")].FromString(body), blocks)


def _in_proto(message, blocks):
    found = set()
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                found |= _in_proto(part, blocks)
        elif field.name == "object_content":
            found |= _in_object(value, blocks)
        elif not (field.name in _ENVELOPE or (field.name == "reason" and value in Refusal.__members__)):
            found.add(field.name)
    return found


def _in_object(content, blocks):
    match content.split(maxsplit=1)[0]:
        case b"Message":
            return _in_proto(message_pb2.Message.FromString(get_object_body(content, Message)), blocks)
        case b"RecordDict":
            return json.loads(get_object_body(content, RecordDict)).keys() - {"constants"}
        case b"ConfigRecord":
            record = dict(ConfigRecord.inflate(content))
            blocks += [record["packed"]] if "packed" in record else []
            return record.keys() - {"name", "size", "tasks", "key", "peers", "packed"}
        case other:
            return {other.decode()}


def listening(process):
    """Return the address, in the kernel's hex, and the port of each TCP socket that a process listens on."""
    own = set()
    for descriptor in Path(f"/proc/{process}/fd").iterdir():
        try:
            own.add(str(descriptor.readlink()))
        except FileNotFoundError:
            continue
    tables = [table for name in ("tcp", "tcp6") if (table := Path(f"/proc/{process}/net/{name}")).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    found = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    return [(host, int(port, 16)) for host, port in found]
