"""``sottovoce sbom``."""

import json

import typer


def sbom() -> None:
    """Print a CycloneDX bill of materials for this installation, as JSON."""
    from sottovoce.sbom import bill_of_materials

    typer.echo(json.dumps(bill_of_materials(), indent=1))
