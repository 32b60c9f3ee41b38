"""How a site knows a person again."""

from sottovoce.client.folder import SiteFolder
from sottovoce.privacy.budget import Group
from tests.support.sites import new_folder


def test_a_persons_group_is_for_life_and_cannot_be_worked_out_from_their_id(tmp_path):
    def held_out(folder):
        groups = (folder.pseudonyms.draw_group(str(id_), folder.ledger.opening) for id_ in range(5000))
        return {id_ for id_, group in enumerate(groups) if group is Group.HELD_OUT}

    folder = new_folder(tmp_path, holdout=0.2)
    reopened = SiteFolder(folder.path, folder.ledger.mark.folder)
    assert held_out(folder) == held_out(reopened) != held_out(new_folder(tmp_path, "other", holdout=0.2))
    assert 800 < len(held_out(folder)) < 1200  # seven deviations
