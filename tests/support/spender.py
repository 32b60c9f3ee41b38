"""A site in a process of its own, to be killed, raced and starved of disk.

It loads once. Then, for each line on standard input, it forks a child that asks for round after round and
appends the hash of each reply to a file, as a coordinator would have received it.
"""

import hashlib
import json
import logging
import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
from flwr.app import MessageType

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit.rig import Probe, nudged_weights
from sottovoce.client.folder import SiteFolder
from sottovoce.client.prepare import People, site_of
from sottovoce.privacy.ledger import Ledger, Receipt
from sottovoce.protocol.messages import CONSTANTS, PACKED
from sottovoce.tasks import TASKS
from tests.support.studies import compact_study


def spend(*, site, marks, received, study, rounds, file_limit=None, late_charge=False, meet_at=()):
    study = compact_study(name=study, stage={"rounds": rounds})
    weights = {name: value + np.float32(os.getpid() % 997) for name, value in nudged_weights(study).items()}
    nobody = People(training=[], cache=FeatureCache())
    probe = Probe(study, site_of(study, TASKS, nobody, SiteFolder(Path(site), Path(marks))))
    log = os.open(received, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    if file_limit:  # a write past it fails in the kernel, as on a full disk
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    os.write(1, b"%d\n" % os.getpid())
    if late_charge:
        _charge_after_sending()
    for number in range(10**6):
        if number // 2 in meet_at:
            _wait_for_the_other(Path(received).with_name(f"at-{number // 2}"))
        # Every other request repeats the one before, as after a lost reply.
        reply = probe.send(MessageType.TRAIN, weights, part=0, round=number // 2)
        if reply.has_error():
            if reply.error.reason == "ROUND_SPENT":
                continue
            os.write(log, f"{reply.error.reason}\n".encode())
            return
        data = reply.content[CONSTANTS][PACKED]
        os.write(log, hashlib.sha256(data).hexdigest().encode() + b"\n")


def _wait_for_the_other(place):
    place.mkdir(exist_ok=True)
    (place / str(os.getpid())).touch()
    deadline = time.monotonic() + 100
    while len(list(place.iterdir())) < 2 and time.monotonic() < deadline:
        time.sleep(0.005)


def _charge_after_sending():
    """A planted bug: each charge is made one request late."""
    real, owed = Ledger.charge, []

    def charge(ledger, request, *rest, **limits):
        if owed:
            real(ledger, owed.pop(), *rest, **limits)
        owed.append(request)
        return Receipt(number=0, request=request, study="", withdrawn=frozenset())

    Ledger.charge, Ledger.store = charge, lambda *_: None


if __name__ == "__main__":
    logging.disable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    nudged_weights(compact_study())
    for line in sys.stdin:
        if not os.fork():
            try:
                spend(**json.loads(line))
            finally:
                os._exit(0)
