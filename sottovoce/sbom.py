"""A CycloneDX bill of materials for the environment that Sottovoce is installed in.

It lists every installed Python distribution, the native libraries that each one carries, and the model
weights that Sottovoce ships. It holds no path, host or user name.
"""

import hashlib
import re
import uuid
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from sottovoce import __version__

Component = dict[str, Any]

_OUR_NAMES = ("sottovoce", "sottovoce-edge")
# Such as libx264-d6533a8d.so.165, where the tool that built the wheel added the hash.
_NATIVE_LIBRARY = re.compile(r"(lib[\w+-]+?)(?:-[0-9a-f]{8})*\.so(?:\.[\d.]+)?")
# Licences that a distribution's own metadata leaves out or misstates. docs/licences.md explains them.
_NATIVE_LICENCES = {
    "libx264": "GPL-2.0-or-later",
    "libx265": "GPL-2.0-or-later",
    "libsndfile_x86_64": "LGPL-2.1-or-later",
    "libsndfile_arm64": "LGPL-2.1-or-later",
    **dict.fromkeys(("libavcodec", "libavdevice", "libavfilter", "libavformat"), "LGPL-3.0-or-later"),
    **dict.fromkeys(("libavutil", "libswresample", "libswscale"), "LGPL-3.0-or-later"),
}
_NAMED_LICENCES = {"opensmile": "audEERING Research License Agreement"}


def bill_of_materials() -> dict[str, Any]:
    """Return the document, in CycloneDX 1.6's JSON form."""
    installed: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions():
        installed.setdefault(_canonical(distribution.name), distribution)  # the first is the one imported

    components = [_library(name, installed[name]) for name in sorted(installed) if name not in _OUR_NAMES]
    own_name = next((name for name in _OUR_NAMES if name in installed), _OUR_NAMES[0])
    product = {
        "type": "application",
        "bom-ref": own_name,
        "name": own_name,
        "version": __version__,
        "licenses": [{"expression": "Apache-2.0"}],
        "components": [_weights(path) for path in sorted(Path(__file__).parent.rglob("*.safetensors"))],
    }
    dependencies = [
        {"ref": name, "dependsOn": sorted(_requirements(installed[name]) & installed.keys() - {name})}
        for name in sorted(installed)
        if name == own_name or name not in _OUR_NAMES
    ]
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid4().urn,
        "version": 1,
        "metadata": {"timestamp": datetime.now(UTC).isoformat(timespec="seconds"), "component": product},
        "components": components,
        "dependencies": dependencies,
    }


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _requirements(distribution: metadata.Distribution) -> set[str]:
    """Return the names that a distribution requires, apart from those of its extras."""
    required = [line for line in distribution.requires or () if not re.search(r"\bextra *==", line)]
    return {_canonical(re.split(r"[^\w.-]", line)[0]) for line in required}


def _library(name: str, distribution: metadata.Distribution) -> Component:
    # A local suffix, as in torch's 2.13.0+cpu, would keep scanners from matching the version's advisories.
    public_version = distribution.version.partition("+")[0]
    matches = (_NATIVE_LIBRARY.fullmatch(file.name) for file in distribution.files or ())
    native = sorted({match[1] for match in matches if match})
    return {
        "type": "library",
        "bom-ref": name,
        "name": name,
        "version": distribution.version,
        "purl": f"pkg:pypi/{name}@{public_version}",
        "licenses": _licences(name, distribution),
        "components": [_native_library(one) for one in native],
    }


def _licences(name: str, distribution: metadata.Distribution) -> list[dict[str, Any]]:
    """Return the SPDX expression that a distribution states, else its classifiers or its own words."""
    about = distribution.metadata.json
    if name in _NAMED_LICENCES:
        return [{"license": {"name": _NAMED_LICENCES[name]}}]
    if "license_expression" in about:
        return [{"expression": about["license_expression"]}]
    classified = [
        line.split(" :: ")[-1] for line in about.get("classifier", ()) if line.startswith("License")
    ]
    own_words = str(about.get("license", "")).strip().splitlines()[:1]
    return [{"license": {"name": licence}} for licence in classified or own_words]


def _native_library(name: str) -> Component:
    licences = [{"expression": _NATIVE_LICENCES[name]}] if name in _NATIVE_LICENCES else []
    return {"type": "library", "name": name, "licenses": licences}


def _weights(path: Path) -> Component:
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    hashes = [{"alg": "SHA-256", "content": digest}]
    return {"type": "machine-learning-model", "name": path.name, "hashes": hashes}
