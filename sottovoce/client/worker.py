"""The long-lived process that answers a site's messages with the installed ClientApp."""

import os
from pathlib import Path

from sottovoce.client.deployed_app import DeployedSite
from sottovoce.protocol.flower.executor import answer_messages


def serve(site: str, corpus: str, socket: str, *plugins: str) -> None:
    """Be a site's worker. It downloads nothing: any model was fetched when its study was approved."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["SOTTOVOCE_NO_PICKLES"] = "1"
    if plugins:
        from sottovoce.methods.objective import load_plugins  # it brings torch with it

        load_plugins(plugins)
    deployed = DeployedSite(Path(site), Path(corpus))
    answer_messages(Path(socket), deployed.answer, deployed.while_idle)
