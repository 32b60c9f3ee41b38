"""Tries a new bundle in a process of its own, so that one that crashes the runtime cannot end the loop."""

import signal
import subprocess
import sys
from pathlib import Path

from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import require_agitation

_SECONDS = 120


def failure_of(bundle: Path) -> str | None:
    """Return why this machine cannot run a bundle, or ``None`` if it gives its known answer."""
    command = [sys.executable, "-P", "-m", __name__, str(bundle)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode == 0:
        return None
    return done.stdout.decode(errors="replace").strip() or f"It crashed or hung (status {done.returncode})."


def _try(bundle: Path) -> int:
    signal.alarm(_SECONDS)  # the deadline is here, so that it holds even if the loop has ended
    from sottovoce.runtime.bundle import read_bundle

    try:
        with bundle.open("rb") as file:
            require_agitation(read_bundle(file, "The file").scorer.settings.task_list, "The file")
    except SottovoceError as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_try(Path(sys.argv[1])))
