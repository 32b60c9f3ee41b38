"""``sottovoce doctor``."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sottovoce.cli.site import Proxy
from sottovoce.errors import SottovoceError

_VERSION = 1


def doctor(
    site: Annotated[Path | None, typer.Option(envvar="SOTTOVOCE_SITE", help="A site's folder.")] = None,
    server: Annotated[
        Path | None, typer.Option(envvar="SOTTOVOCE_SERVER", help="A coordinator's folder.")
    ] = None,
    invitation: Annotated[
        str | None, typer.Option(help="Check the way to an invitation's sender instead. It is not used up.")
    ] = None,
    proxy: Proxy = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Find out why a site cannot work or reach its coordinator.

    By default it checks ./site and ./coordinator.
    """
    from sottovoce.client.connection import route_of
    from sottovoce.client.status import site_checks
    from sottovoce.net.pki.invitations import read_invitation
    from sottovoce.protocol.checkup import route_checks
    from sottovoce.server.folder import CoordinatorFolder
    from sottovoce.server.service import coordinator_checks

    if proxy and not invitation:
        raise typer.BadParameter(
            "goes with --invitation. A site uses the proxy that it joined with.", param_hint="--proxy"
        )
    if not (site or server):
        site = _if_there(Path("site"))
        server = _if_there(Path("coordinator"))
    if invitation:
        checks = list(route_checks(route_of(read_invitation(invitation, "site"), proxy)))
    else:
        checks = list(coordinator_checks(CoordinatorFolder(server))) if server else []
        checks += site_checks(site) if site else []
    if not checks:
        raise SottovoceError("There is nothing to check here. Give --site, --server or --invitation.")
    passed = all(check.passed for check in checks)
    if as_json:
        found = {"version": _VERSION, "passed": passed, "checks": [asdict(check) for check in checks]}
        typer.echo(json.dumps(found, indent=2))
    else:
        for check in checks:
            verdict = "ok" if check.passed else "FAIL"
            typer.echo(f"{verdict:<5} {check.name:<12} {check.detail}")
    if not passed:
        raise typer.Exit(1)


def _if_there(folder: Path) -> Path | None:
    return folder if folder.is_dir() else None
