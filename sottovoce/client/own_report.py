"""A site's exact results on its own people. They stay at the site."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.folder import SiteFolder
from sottovoce.methods.site_data import PreparedPerson
from sottovoce.models.inputs import study_input
from sottovoce.privacy.budget import Group
from sottovoce.runtime.scorer import Scorer
from sottovoce.study.schema import Study


@dataclass(frozen=True, eq=False)
class OwnReport:
    """A final model and a site's people. The work depends on the data, so no reply may wait for it."""

    folder: SiteFolder
    study: Study
    scorer: Scorer
    people: Sequence[PreparedPerson]

    def write(self, *, is_synthetic: bool) -> Path:
        """Write the report and its page, and return where the page is."""
        from sottovoce.evaluation.cohort_table import exact_table
        from sottovoce.evaluation.dataset import Dataset
        from sottovoce.evaluation.site_report import site_page, site_results

        policy = self.folder.policy()
        spec = policy.data_spec(self.study)
        training, held_out = (
            [person.speaker for person in self.people if person.group is group]
            for group in (Group.TRAINING, Group.HELD_OUT)
        )
        groups = {"training": training, "held out": held_out}
        results = {}
        if self.people:
            dataset = Dataset(groups, spec, self.scorer.front_end, study_input(self.study), FeatureCache())
            tasks = [task.name for task in spec.tasks if task.name in self.scorer.settings.tasks]
            results = site_results(dataset, self.scorer, dataset.split(held_out), tasks)
        report = {
            "study": self.study.name,
            "site": policy.cohort,
            "synthetic": is_synthetic,
            "cohort_table": exact_table(groups, spec),
            "results": results,
        }
        return self.folder.keep_report(self.study.digest(), report, site_page(report))
