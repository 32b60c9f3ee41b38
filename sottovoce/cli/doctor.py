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
    """Find out why a site and its coordinator cannot talk. By default it checks ./site and ./coordinator."""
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
        site, server = (path if path.is_dir() else None for path in (Path("site"), Path("coordinator")))
    if invitation:
        checks = list(route_checks(route_of(read_invitation(invitation, "site"), proxy)))
    else:
        checks = list(coordinator_checks(CoordinatorFolder(server))) if server else []
        checks += site_checks(site) if site else []
    if not checks:
        raise SottovoceError("There is nothing to check here. Give --site, --server or --invitation.")
    passed = all(check.passed for check in checks)
    if as_json:
        typer.echo(
            json.dumps({"version": _VERSION, "passed": passed, "checks": list(map(asdict, checks))}, indent=2)
        )
    else:
        typer.echo("\n".join(f"{'ok' if c.passed else 'FAIL':<5} {c.name:<12} {c.detail}" for c in checks))
    if not passed:
        raise typer.Exit(1)
