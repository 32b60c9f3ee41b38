"""``make demo-sites``: a coordinator and three sites of synthetic voices, as real processes over TLS."""

import json
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from examples.deployment import LocalDeployment
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.errors import SottovoceError

_SITES = ("north", "south", "west")
_PEOPLE, _DECLARED = 30, 25
_STUDY = "name: demo\n"


def main() -> None:
    """Run one study from invitation to bundle, in a folder that is removed afterwards."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with TemporaryDirectory(prefix="sottovoce-sites-") as root, LocalDeployment(Path(root)) as deployment:
            _show(deployment)
    except SottovoceError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Every process has ended, and every file is removed.")
    print("Done. Every process has ended, and every file is removed. docs/deploy.md has the real thing.")


def _show(deployment: LocalDeployment) -> None:
    root = deployment.root
    _step("Starting a coordinator")
    deployment.start_coordinator()
    print(f"Watch it at {json.loads(deployment.run('server', 'status', '--json'))['service']['page']}")
    _step(f"Three sites, each of {_PEOPLE} synthetic people, join by invitation")
    for seed, site in enumerate(_SITES):
        deployment.add_site(site, "--size", _DECLARED, "--test-data")
        deployment.start_site(site, write_small_cohort(root / f"{site}-corpus", _PEOPLE, seed))
    _step("The operators exchange their keys for secure aggregation, without the coordinator")
    deployment.pin_each_other(_SITES)
    print(deployment.at(_SITES[0], "key"), end="")
    (root / "study.yaml").write_text(_STUDY)
    hash_ = deployment.submit(root / "study.yaml", "--wait", 300)
    _step("Each site reads the study, and approves its hash")
    print(deployment.at(_SITES[0], "approve"), end="")
    for site in _SITES:
        deployment.at(site, "approve", hash_)
    _step("Training")
    study = deployment.ended(hash_, every=5)
    print(deployment.run("server", "status"), end="")
    if study["state"] != "finished":
        raise SottovoceError(study["message"])
    _step(f"The ledger of {_SITES[0]}")
    print(deployment.at(_SITES[0], "ledger"), end="")
    _step("The new bundle scores a synthetic recording")
    recording = min((root / f"{_SITES[0]}-corpus").rglob("*.wav"))
    print(deployment.run("score", Path(study["folder"]) / "model.sottovoce", recording), end="")


def _step(title: str) -> None:
    print(f"\n== {title}", flush=True)


if __name__ == "__main__":
    main()
