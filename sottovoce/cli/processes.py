"""The two supervised processes that need parts of several layers, put together."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

Plugins = Annotated[
    list[Path] | None,
    typer.Option(exists=True, dir_okay=False, help="A Python file of your own objectives; repeat it."),
]


def load_plugins(paths: Iterable[str | Path] | None) -> None:
    """Run the operator's own files of objectives."""
    for path in paths or ():
        from sottovoce.methods.plugins import load_plugin  # it brings torch with it

        load_plugin(Path(path))


def runner(folder: str, link_port: str, hub: str, *plugins: str) -> None:
    """Run a coordinator's studies."""
    from sottovoce.server.folder import CoordinatorFolder
    from sottovoce.server.link import Link
    from sottovoce.server.runner import Runner
    from sottovoce.simulations.reference import public_embeddings

    load_plugins(plugins)
    link = Link(CoordinatorFolder(Path(folder)), int(link_port))
    Runner(link, public_embeddings, Path(hub) if hub else None).serve()


def worker(site: str, corpus: str, port: str, secret: str, *plugins: str) -> None:
    """Answer a site's messages. It downloads nothing: any model was fetched when its study was approved."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    from sottovoce.client.keeper import keeper_app
    from sottovoce.client.worker import work

    load_plugins(plugins)
    work(keeper_app(Path(site), Path(corpus), device_scorer), int(port), secret)


def device_scorer(*arguments: Any) -> Any:
    """Return what a device would run. Its imports wait until a study has a private evaluation."""
    from sottovoce.simulations import throwaway

    return throwaway.device_scorer(*arguments)
