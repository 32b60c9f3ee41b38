"""Which sites can be in a masked round together."""

from collections.abc import Mapping

from sottovoce.protocol.messages import SiteKeys


def agreed_roster(
    declared: Mapping[str, SiteKeys], sizes: Mapping[str, int], largest: int
) -> tuple[dict[str, str], dict[str, str]]:
    """Choose sites that have all pinned each other, so that no refusal wastes a round.

    Returns:
        The public key of each site in the roster, and why each other site is left out.
    """
    sites = sorted(declared)
    left_out = {}

    def strangers(site: str) -> list[str]:
        others = (name for name in sites if name != site)
        return [name for name in others if not _pin_each_other(declared[site], declared[name])]

    while sites:
        site = max(sites, key=lambda name: (len(strangers(name)), -sizes[name], name))
        if names := ", ".join(strangers(site)):
            left_out[site] = f"it and {names} have not both pinned each other's keys with sottovoce site pin"
        elif len(sites) > largest:
            left_out[site] = f"the study's largest_roster of {largest} is full"
        else:
            break
        sites.remove(site)
    return {site: declared[site].key for site in sites}, left_out


def _pin_each_other(one: SiteKeys, other: SiteKeys) -> bool:
    return one.key != other.key and one.key in other.peers and other.key in one.peers
