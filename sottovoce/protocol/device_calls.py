"""The gRPC calls between a device and its hub. Messages are JSON or raw bytes, so nothing is generated."""

import os
from enum import StrEnum

# gRPC reads these as it is imported, so both parties take it from here.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would print every failed handshake, from C
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")  # its own resolver knows no .local names
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc as grpc

from sottovoce.protocol.devices import PROTOCOL

SERVICE_PREFIX = "sottovoce.hub.v"
SERVICE = f"{SERVICE_PREFIX}{PROTOCOL}"
MAX_MESSAGE_BYTES = 256_000


class Call(StrEnum):
    """``ENROL`` has a port of its own. Every other call needs the device's certificate."""

    ENROL = "Enrol"  # a secret, a certificate request and consent, for a certificate and the signing root
    LISTEN = "Listen"  # the revision that the device knows, for another as soon as there is one
    FETCH = "Fetch"  # a TUF file's name, for its bytes in pieces
    REPORT = "Report"  # a Report, for a Reply
    CONSENT = "Consent"  # a Consent, for any warning
    TRENDS = "Trends"  # a Day, for nothing
    KEY = "Key"  # the id of one of its wearer's devices, for the wearer's id and that card's wrapping key
    RENEW = "Renew"  # a certificate request, for a certificate
    LEAVE = "Leave"  # nothing, for any warning; the hub erases the wearer's records
