"""``make demo-sites``: a coordinator and three sites of synthetic voices, as real processes over TLS.

Every setting is the default. With ``--keep`` the coordinator then stays up, until it is interrupted.
"""

import argparse
import json
import re
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from examples.deployment import LocalDeployment
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.run_folder import choose_folder

_SITES = ("north", "south", "west")
_PEOPLE_AT_A_SITE = 200
_DECLARED_SIZE = 160  # a site holds out a fifth of its people


def main() -> None:
    """Run one study from the invitations to the report, and keep only the study's files."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", action="store_true", help="leave the status page up, until Ctrl-C")
    parser.add_argument("--out", type=Path, help="a new folder for the report and the model")
    asked = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        out = choose_folder(asked.out, overwrite=False, default="run-sites")
        with TemporaryDirectory(prefix="sottovoce-sites-") as root, LocalDeployment(Path(root)) as deployment:
            _start(deployment)
            _train(deployment)
            _show_results(deployment, out)
            if asked.keep:
                print("The status page stays up until you press Ctrl-C.", flush=True)
                signal.pause()
    except SottovoceError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Every process has ended.")
    print("Every process has ended. To keep the status page up, run make demo-sites KEEP=1.")


def _start(deployment: LocalDeployment) -> None:
    with ProcessPoolExecutor(len(_SITES)) as pool:
        corpora = [
            pool.submit(write_small_cohort, deployment.root / f"{site}-corpus", _PEOPLE_AT_A_SITE, seed)
            for seed, site in enumerate(_SITES)
        ]
        _step("Starting a coordinator")
        deployment.start_coordinator()
        print(f"Watch the study on its status page: {deployment.status()['service']['page']}")
        _step(f"Three sites, each of {_PEOPLE_AT_A_SITE} synthetic people, join by invitation")
        for site in _SITES:
            deployment.add_site(site, "--size", _DECLARED_SIZE)
        _step("Their operators pin each other's keys, so that the sites can share the noise")
        deployment.pin_each_other(_SITES)
        for site, corpus in zip(_SITES, corpora, strict=True):
            deployment.start_site(site, corpus.result())
    deployment.until(
        lambda: all(site["state"] == "online" for site in deployment.status()["sites"]), "the sites to start"
    )


def _train(deployment: LocalDeployment) -> None:
    _step("The coordinator submits the default study. Each site reads it, and approves its hash")
    hash_ = deployment.submit("default")
    print(deployment.at(_SITES[0], "approve"), end="")
    for site in _SITES:
        deployment.at(site, "approve", hash_)
    _step("The sites read their recordings, and then train. This takes a few minutes")
    study = deployment.ended(hash_, seconds=3600, every=1)
    print(deployment.run("server", "status"), end="")
    if study["state"] != "finished":
        raise SottovoceError(study["message"])
    _step(f"The ledger of {_SITES[0]}")
    print(deployment.at(_SITES[0], "ledger"), end="")


def _show_results(deployment: LocalDeployment, out: Path) -> None:
    page = deployment.status()["service"]["page"]
    _download_linked_files(httpx.URL(page), out)
    report = json.loads((out / "private-report.json").read_text())
    _step("The results, on synthetic voices, from noised sums alone")
    for row in report["cohort"]:
        if row["variable"] == "sex" and row["value"] in ("female", "male"):
            print(f"{row['value'].capitalize()} participants: {_with_interval(row, 'count', 0)}")
    for task, figures in report["results"].items():
        print(f"AUC of {task} on held-out people: {_with_interval(figures['auc'], 'value', 2)}")
    print(f'\nOn the status page, "Read the report" leads to the cohort table and the curves: {page}')
    print(f"A copy of that report is {out / 'report.html'}, beside the model.")


def _download_linked_files(page: httpx.URL, out: Path) -> None:
    """Save each file that the status page links to, as a browser would."""
    out.mkdir(parents=True)
    with httpx.Client(trust_env=False, timeout=60) as browser:
        for link in re.findall(r'<a [^>]*href="([^"]+)"', browser.get(page).raise_for_status().text):
            (out / Path(link).name).write_bytes(browser.get(page.join(link)).raise_for_status().content)


def _with_interval(figure: dict[str, Any], key: str, digits: int) -> str:
    if figure[key] is None:
        return "too few people to tell"
    return f"{figure[key]:.{digits}f} ({figure['low']:.{digits}f} to {figure['high']:.{digits}f})"


def _step(title: str) -> None:
    print(f"\n== {title}", flush=True)


if __name__ == "__main__":
    main()
