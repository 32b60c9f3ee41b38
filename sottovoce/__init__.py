"""Sottovoce: differentially private federated training of speech models.

The commands and file formats in ``docs/`` are the public surface. So are ``sottovoce.api`` and the
names in ``sottovoce.methods``; every other name in this package is internal and may change.
"""

import os

__version__ = "0.3.0"

# Flower reads these as it is imported, and calls out unless they are set.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
