"""Simulated sites: the real client code, on ledgers that are thrown away afterwards."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from sottovoce.client.folder import SiteFolder, create_site_folder
from sottovoce.client.people import People
from sottovoce.client.policy import Policy
from sottovoce.client.site import Site
from sottovoce.models.voice import VoiceModel
from sottovoce.privacy.budget import Filter
from sottovoce.runtime.scorer import Scorer
from sottovoce.simulations.reference import ship
from sottovoce.study.schema import Study
from sottovoce.wire.messages import SiteCard

MakeSite = Callable[[Study, Sequence[str], SiteCard, People], Site]


@contextmanager
def throwaway_sites() -> Iterator[MakeSite]:
    """Yield a maker of sites whose folders last as long as the ``with`` block."""
    with TemporaryDirectory(prefix="sottovoce-ledgers-") as scratch:
        yield partial(_site, Path(scratch))


def device_scorer(study: Study, models: Sequence[VoiceModel]) -> Scorer:
    """Return what a device would run: the models' bundle, if they can have one."""
    return ship(study, models, privacy={}, about={})[1]


def _site(scratch: Path, study: Study, tasks: Sequence[str], card: SiteCard, people: People) -> Site:
    return Site(study, tasks, people, throwaway_folder(scratch, study, card), partial(device_scorer, study))


def throwaway_folder(scratch: Path, study: Study, card: SiteCard) -> SiteFolder:
    """Its policy allows any study and sets no lifetime cap. The ledger still holds it to its study's plan."""
    own = Path(mkdtemp(dir=scratch))
    policy = Policy(
        cohort=card.name,
        declared_size=card.size,
        tasks=card.tasks,
        lifetime_epsilon=math.inf,
        delta=study.privacy.delta,
        minimum_cohort=1,
        test_data=True,
    )
    return create_site_folder(own / "site", policy, holdout=0.0, meter=Filter(), marks=own / "marks")
