"""Brings the model store into line with the hub's signed catalogue. python-tuf decides what can be trusted.

A device takes the newest release that is offered to it. It also takes the newest with the encoder that
it runs now, which needs no new onboarding. It fetches nothing else, whatever else the hub has signed.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from tuf.api import exceptions
from tuf.ngclient import FetcherInterface, TargetFile, Updater, UpdaterConfig

from sottovoce.edge.hub_client import smoke_test
from sottovoce.edge.hub_client.connection import HubConnection, HubError
from sottovoce.edge.hub_client.enrolment import Enrolment
from sottovoce.edge.hub_client.model_store import ModelStore
from sottovoce.edge.records import link_folder, locked
from sottovoce.errors import SottovoceError
from sottovoce.protocol.device_calls import Call
from sottovoce.protocol.devices import CATALOGUE, MAX_TARGET_BYTES, ModelRelease, UpdateFault, read_catalogue
from sottovoce.storage.files import flush

_DOWNLOAD_SECONDS = 300  # for all the files of one update
_CATALOGUE_BYTES = 1_000_000
_CONFIG = UpdaterConfig(max_delegations=0, snapshot_max_length=16_384, targets_max_length=_CATALOGUE_BYTES)
_NEWEST_KEPT = 2
_FAULTS = (  # the first that fits
    (
        exceptions.ExpiredMetadataError,
        UpdateFault.EXPIRED,
        "The hub's releases look stale; check both clocks",
    ),
    (exceptions.RepositoryError, UpdateFault.UNTRUSTED, "An update was refused"),
    (exceptions.DownloadLengthMismatchError, UpdateFault.UNTRUSTED, "An update was refused"),
    (exceptions.DownloadError, UpdateFault.DOWNLOAD, "An update could not be downloaded"),
    (OSError, UpdateFault.STORAGE, "An update could not be stored; check the card"),
    (SottovoceError, UpdateFault.UNTRUSTED, "An update was refused"),
)


class UpdateError(SottovoceError):
    """An update failed. What the device was running is still stored, unless it was withdrawn."""

    def __init__(self, fault: UpdateFault, text: str) -> None:
        super().__init__(text)
        self.fault = fault


class _Fetcher(FetcherInterface):
    def __init__(self, hub: HubConnection) -> None:
        self._hub, self._deadline = hub, time.monotonic() + _DOWNLOAD_SECONDS

    def _fetch(self, url: str) -> Iterator[bytes]:
        try:
            with closing(
                self._hub.stream(Call.FETCH, url.encode(), self._deadline - time.monotonic())
            ) as pieces:
                yield from pieces
        except KeyError as error:
            raise exceptions.DownloadHTTPError(f"the hub has no {url}", 404) from error
        except TimeoutError as error:
            raise exceptions.SlowRetrievalError(f"it took over {_DOWNLOAD_SECONDS:g} s") from error
        except HubError as error:
            raise exceptions.DownloadError(str(error)) from error


class Updates:
    """One look for updates. A bundle that fails its smoke test is not fetched twice in it."""

    def __init__(self, state: Path, enrolment: Enrolment) -> None:
        self._state, self._enrolment = state, enrolment
        self._models = ModelStore(state)
        self._trusted = link_folder(state) / "tuf"
        self._failures: dict[str, str] = {}

    def catch_up(self, hub: HubConnection) -> None:
        """Drop what was withdrawn, and fetch and try what is new."""
        try:
            with locked(self._state):
                updater = self._refreshed(hub)
                try:
                    failure = self._fetch_releases(updater, self._catalogue(updater))
                finally:
                    self._models.prune()
        except tuple(kind for kind, _, _ in _FAULTS) as error:
            fault, text = next((fault, text) for kind, fault, text in _FAULTS if isinstance(error, kind))
            reason = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
            raise UpdateError(fault, f"{text} ({reason}).") from error
        if failure:
            raise UpdateError(UpdateFault.BAD_MODEL, failure)

    def _refreshed(self, hub: HubConnection) -> Updater:
        for folder in (self._trusted, self._models.folder):
            folder.mkdir(exist_ok=True)
        for leftover in self._trusted.glob("tmp*"):  # of an update that was cut off
            leftover.unlink()
        updater = Updater(
            str(self._trusted),
            "metadata/",
            target_base_url="targets/",
            fetcher=_Fetcher(hub),
            config=_CONFIG,
            bootstrap=self._enrolment.root.encode(),
        )
        try:
            updater.refresh()
        finally:  # python-tuf does not flush, and a power cut must not bring back a revoked key
            for path in (*self._trusted.rglob("*"), self._trusted):
                flush(path)
        return updater

    def _catalogue(self, updater: Updater) -> list[ModelRelease]:
        path, target = self._trusted / CATALOGUE, _target(updater, CATALOGUE, _CATALOGUE_BYTES)
        if not updater.find_cached_target(target, str(path)):
            updater.download_target(target, str(path))
        return read_catalogue(path.read_bytes())

    def _fetch_releases(self, updater: Updater, releases: list[ModelRelease]) -> str | None:
        """Return why a newer release than those taken was passed over, if one was."""
        before, held = [release.digest for release in self._models.usable()], self._models.in_use()
        had = [release for release in releases if release.digest in before and not release.withdrawn]
        had = [release for release in had if updater.find_cached_target(*self._place(updater, release))]
        self._set_usable(had)  # a withdrawal holds even if no download succeeds
        device = self._enrolment.device
        open_to_us = [o for o in releases if o.reaches(device) or (o.digest in before and not o.withdrawn)]
        encoders = {release.encoder for release in releases if release.digest in (held[:1] or before)}
        chosen, failures = [], []
        for line in (open_to_us, *([o for o in open_to_us if o.encoder == encoder] for encoder in encoders)):
            for release in line:
                if release in had or not (failure := self._fetched(updater, release)):
                    chosen.append(release)
                    had = [one for one in releases if one in had or one == release]
                    self._set_usable(had)
                    break
                failures.append(f"Release {release.number} failed its check here, and is not used. {failure}")
        self._set_usable(
            [*had[:_NEWEST_KEPT], *chosen, *(release for release in had if release.digest in held)]
        )
        return next(iter(failures), None)

    def _fetched(self, updater: Updater, release: ModelRelease) -> str | None:
        """Put a bundle's file in place, or return why it cannot be run."""
        if release.digest not in self._failures:
            (target, path), incoming = self._place(updater, release), self._models.folder / "incoming"
            updater.download_target(target, str(incoming))
            flush(incoming)
            if failure := smoke_test.failure_of(incoming):
                self._failures[release.digest] = failure
            else:
                incoming.replace(path)
                flush(self._models.folder)
        return self._failures.get(release.digest)

    def _place(self, updater: Updater, release: ModelRelease) -> tuple[TargetFile, str]:
        target = _target(updater, release.target, MAX_TARGET_BYTES)
        if target.hashes.get("sha256") != release.digest:
            raise exceptions.RepositoryError(
                f"release {release.number} is not the file that the catalogue names"
            )
        return target, str(self._models.path_of(release.digest))

    def _set_usable(self, releases: Iterable[ModelRelease]) -> None:
        self._models.set_usable({release.digest: release.number for release in releases})


def _target(updater: Updater, name: str, max_bytes: int) -> TargetFile:
    target = updater.get_targetinfo(name)
    if target is None or target.length > max_bytes:
        raise exceptions.RepositoryError(f"{name} is not signed, or is over {max_bytes:,} bytes")
    return target
