"""One sync with the hub, for updates and a fresh certificate.

The link runs it in a child process, so that python-tuf never stays in the loop's memory.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sottovoce.edge.hub_client.connection import HubError, connect
from sottovoce.edge.hub_client.enrolment import read_enrolment
from sottovoce.protocol.devices import UpdateFault

Outcome = tuple[UpdateFault, str] | None  # what went wrong, for the hub and in words

_SECONDS = 1800
_LOOK_SECONDS = 0.2


def run(state: Path) -> Outcome:
    """Sync in this process."""
    from sottovoce.edge.hub_client.joining import renew_if_due
    from sottovoce.edge.hub_client.updates import UpdateError, Updates

    if (enrolment := read_enrolment(state)) is None:
        return None
    try:
        with connect(enrolment) as hub:
            try:
                Updates(state, enrolment).catch_up(hub)
            finally:
                renew_if_due(state, enrolment, hub)
    except UpdateError as error:
        return error.fault, str(error)
    except HubError as error:
        return UpdateFault.DOWNLOAD, str(error)
    return None


def run_in_child(state: Path, abandoned: Callable[[], bool]) -> Outcome:
    """Sync in a child, which is killed if ``abandoned``. An update can be cut off anywhere."""
    command = [sys.executable, "-P", "-m", __name__, str(state)]
    nowhere, said = subprocess.DEVNULL, None
    with subprocess.Popen(command, stdin=nowhere, stdout=subprocess.PIPE, stderr=nowhere) as child:
        while said is None:
            if abandoned():
                child.kill()
            with suppress(subprocess.TimeoutExpired):
                said, _ = child.communicate(timeout=_LOOK_SECONDS)
    if child.returncode:
        return UpdateFault.DOWNLOAD, (
            f"An update stopped with status {child.returncode}. To see why, run: {' '.join(command)}"
        )
    outcome = json.loads(said)
    return outcome and (UpdateFault(outcome[0]), outcome[1])


if __name__ == "__main__":
    signal.alarm(_SECONDS)
    print(json.dumps(run(Path(sys.argv[1]))))
