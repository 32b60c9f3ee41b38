"""The SHA-256 of the weights of each model from outside Sottovoce that a study uses."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from sottovoce.errors import SottovoceError
from sottovoce.models.downloads import require_digest, weights_digest
from sottovoce.models.inputs.networks import describe
from sottovoce.models.speakers import published_weights, speaker_network
from sottovoce.models.text import text_digest
from sottovoce.study.errors import SettingError, unknown
from sottovoce.study.outside_models import Kind, outside_models
from sottovoce.study.schema import Study


def _digest(name: str, kind: Kind) -> str:
    """Return the SHA-256 of a model's weights, fetching the model if need be."""
    if kind == "speech":
        return describe(name).sha256
    if kind == "text":
        return text_digest(name)
    speaker_network(name)  # fetches and converts it, or says how to
    return weights_digest([published_weights(name)])


def verified_digests(study: Study, approved: Mapping[str, str]) -> dict[str, str]:
    """Return every outside model's hash. Each must be what the study, or else a site's approval, names."""
    found = {name: _digest(name, kind) for name, kind in outside_models(study).items()}
    for name, digest in found.items():
        require_digest(name, digest, study.outside_models.get(name) or approved.get(name))
    return found


def pinned(study: Study) -> Study:
    """Return the study with the hash of every outside model that this machine has or can fetch."""
    unpinned = outside_models(study).keys() - study.outside_models.keys()
    return study.with_outside_models(_available_digests(study, unpinned))


def check_named_digests(study: Study) -> None:
    """Refuse other weights than the study names. A coordinator need not hold what only its sites use."""
    used = outside_models(study)
    for name in study.outside_models:
        if name not in used:
            raise unknown(("outside_models", name), "outside model in this study", used)
    for name, digest in _available_digests(study, study.outside_models.keys()).items():
        try:
            require_digest(name, digest, study.outside_models[name])
        except SottovoceError as error:
            raise SettingError(("outside_models", name), str(error)) from None


def _available_digests(study: Study, names: Collection[str]) -> dict[str, str]:
    """Return the hash of each of these models that this machine has or can fetch."""
    found: dict[str, str] = {}
    for name, kind in outside_models(study).items():
        if name in names:
            with suppress(SottovoceError):
                found[name] = _digest(name, kind)
    return found
