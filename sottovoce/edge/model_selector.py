"""Which model the loop runs: the operator's, or the newest release that the wearer has a baseline for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sottovoce.audio.frontend import Floats
from sottovoce.edge.folder import Folder
from sottovoce.edge.hub_client.model_store import ModelStore
from sottovoce.edge.onboarding import Onboarding, load_onboarding
from sottovoce.edge.wearer import WearerProfile
from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import Condition, require_agitation
from sottovoce.runtime.bundle import Bundle, load_bundle

_ONBOARD = "Run `sottovoce edge onboard`."
_NEWER = f"A newer model has another encoder, so the old one still runs. {_ONBOARD}"
_NO_MODEL = "There is no usable model. Publish one at the hub, or give --model."


class HealthIssue(NamedTuple):
    """Something that is wrong: the condition that the hub is told, and a sentence for the device's log."""

    condition: Condition
    detail: str


@dataclass(frozen=True, eq=False)
class ActiveModel:
    """A model, with the wearer's baseline and profile for it."""

    model: Bundle
    wearer: WearerProfile
    onboarding: str  # its digest
    voice: Floats | None = None  # the speaker model's profile, where the model asks for the wearer check


def load_model(path: Path) -> Bundle:
    """Open a bundle that can score agitation."""
    model = load_bundle(path)
    require_agitation(model.scorer.settings.task_list, path)
    return model


def released_models(models: ModelStore, log: Callable[[str], None]) -> Iterator[Bundle]:
    """Yield the stored models that open, newest first."""
    for release in models.usable():
        try:
            model = load_model(release.path)
        except SottovoceError as error:
            log(f"Passed over release {release.number}: {error}")
            continue
        if model.digest == release.digest:
            yield model
        else:
            log(f"Passed over release {release.number}: {release.path} is not the file that was signed.")


def available_models(folder: Folder, named: Path | None, log: Callable[[str], None]) -> list[Bundle]:
    """Return the named model, or every release, newest first. Raise if there is none."""
    models = [load_model(named)] if named else list(released_models(ModelStore(folder.path), log))
    if not models:
        raise SottovoceError(
            f"{folder.path}: holds no model. Give --model, or enrol the device and start "
            "`sottovoce edge run`, which fetches one from the hub."
        )
    return models


class ModelSelector:
    """Holds the model in use, and chooses again whenever the releases or the onboarding change."""

    def __init__(self, folder: Folder, named: Bundle | None, log: Callable[[str], None]) -> None:
        self.active: ActiveModel | None = None
        self.issue: HealthIssue | None = None
        self._folder, self._named, self._log = folder, named, log
        self._models = ModelStore(folder.path)
        self.choose()

    def outdated(self) -> bool:
        """Say whether there is reason to ``choose`` again. This is cheap."""
        return self._stamps() != self._seen

    def choose(self) -> None:
        """Choose afresh. The model in use is let go first, so that memory never holds two."""
        self._seen, self.active = self._stamps(), None
        self.active, self.issue = self._best()
        if self.active and not self._named:
            self._models.mark_in_use(self.active.model.digest)

    def _stamps(self) -> object:
        paths = [self._folder.onboarding, *([] if self._named else (r.path for r in self._models.usable()))]
        return [(path, _stamp(path)) for path in paths]

    def _best(self) -> tuple[ActiveModel | None, HealthIssue | None]:
        onboarding, wanted = self._onboarding()
        waiting = False
        for model in [self._named] if self._named else released_models(self._models, self._log):
            if onboarding and (recordings := onboarding.recordings.get(model.encoder_digest)):
                voice = onboarding.voice() if model.wearer_check else None
                active = ActiveModel(
                    model, WearerProfile.of(model.scorer, recordings), onboarding.digest, voice
                )
                return active, HealthIssue(Condition.NEEDS_ONBOARDING, _NEWER) if waiting else None
            waiting = True
        if waiting:
            return None, HealthIssue(Condition.NEEDS_ONBOARDING, wanted)
        return None, HealthIssue(Condition.NO_MODEL, _NO_MODEL)

    def _onboarding(self) -> tuple[Onboarding | None, str]:
        """Return the onboarding, and what to say if no model can use it."""
        try:
            onboarding = load_onboarding(self._folder)
        except SottovoceError as error:
            return None, str(error)
        reason = "the wearer was onboarded with another encoder" if onboarding else "no wearer is onboarded"
        return onboarding, f"{self._folder.path}: {reason}. {_ONBOARD}"


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None
