"""The models from outside Sottovoce that a study uses, and the SHA-256 of each one's weights."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from sottovoce.errors import SottovoceError
from sottovoce.methods.mine import MineSettings
from sottovoce.methods.ussd import UssdSettings
from sottovoce.models.downloads import require_digest, weights_digest
from sottovoce.models.inputs.networks import describe
from sottovoce.models.speakers import published_weights, speaker_network
from sottovoce.models.text import DEFAULT_TEXT_MODEL, text_digest
from sottovoce.study.faults import SettingError, unknown, validated
from sottovoce.study.schema import Study


def outside_models(study: Study) -> dict[str, Callable[[], str]]:
    """Return each model that the study would download, or read from a folder, with the way to its hash.

    Nothing is fetched or read until one of those is called.
    """
    mine = validated(MineSettings, study.methods.get("mine"), ("methods", "mine"))
    ussd = validated(UssdSettings, study.methods.get("ussd"), ("methods", "ussd"))
    objectives, embedded = study.objective_names, ("attributes", DEFAULT_TEXT_MODEL)
    uses = [
        (study.model.pretrained, _speech_digest),
        (study.front_end.input == "wav2vec2" and study.front_end.wav2vec2_model, _speech_digest),
        (
            "mine" in objectives and (mine.source, mine.text_model) != embedded and mine.text_model,
            text_digest,
        ),
        ("ussd" in objectives and ussd.speaker_model != "shipped" and ussd.speaker_model, _speaker_digest),
        (study.voting.text_model, text_digest),
    ]
    return {name: partial(digest, name) for name, digest in uses if isinstance(name, str) and name}


def verified_digests(study: Study, approved: Mapping[str, str]) -> dict[str, str]:
    """Return every outside model's hash. Refuse any but what the study, or else a site's approval, names."""
    found = {name: digest() for name, digest in outside_models(study).items()}
    for name, digest in found.items():
        require_digest(name, digest, study.outside_models.get(name) or approved.get(name))
    return found


def pinned(study: Study) -> Study:
    """Return the study with the hash of every outside model that this machine has or can fetch."""
    return study.with_outside_models(_held(study, lambda name: name not in study.outside_models))


def check_named_digests(study: Study) -> None:
    """Refuse other weights than the study names. A coordinator need not hold what only its sites use."""
    for name in study.outside_models.keys() - (used := outside_models(study)).keys():
        raise unknown(("outside_models", name), "outside model in this study", used)
    for name, digest in _held(study, study.outside_models.__contains__).items():
        try:
            require_digest(name, digest, study.outside_models[name])
        except SottovoceError as error:
            raise SettingError(("outside_models", name), str(error)) from None


def _held(study: Study, wanted: Callable[[str], bool]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, digest in outside_models(study).items():
        with suppress(SottovoceError):
            found |= {name: digest()} if wanted(name) else {}
    return found


def _speech_digest(name: str) -> str:
    return describe(name).sha256


def _speaker_digest(name: str) -> str:
    speaker_network(name)  # fetches and converts it, or says how to
    return weights_digest([published_weights(name)])
