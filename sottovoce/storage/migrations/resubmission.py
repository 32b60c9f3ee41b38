"""Recognises a hand-written study that an earlier release has run already.

The same file resolves to other settings today, since defaults have changed. Under its new hash every site
would pay for it a second time.
"""

from collections.abc import Mapping
from typing import Any

# The settings whose defaults are still those of version 1. They must agree even if the file omits them.
_UNCHANGED = ("front_end", "voting", "tasks", "attributes", "recorded_tasks")
_UNCHANGED_PRIVACY = ("epsilon", "delta", "max_sites_per_participant")


def resolved_in_version_1_to(
    written: Mapping[str, Any], resolved: Mapping[str, Any], stored: Mapping[str, Any]
) -> bool:
    """Say whether version 1 may have resolved a file to this stored study.

    Args:
        written: The settings that the file gives.
        resolved: All of its settings, as it resolves today.
        stored: All the settings of a study of version 1.
    """
    # Version 1 named some studies of held vowels after their preset.
    names = [resolved["name"]] if "name" in written else ["default", "vowels"]
    return (
        stored["name"] in names
        and all(resolved[key] == stored[key] for key in _UNCHANGED)
        and all(resolved["privacy"][key] == stored["privacy"][key] for key in _UNCHANGED_PRIVACY)
        and _agree_where_written(written, {**resolved, "version": stored["version"]}, stored)
    )


def _agree_where_written(written: Any, resolved: Any, stored: Any) -> bool:
    if isinstance(written, Mapping):
        keys = written.keys() & resolved.keys()  # the resolver drops an unused objective's settings
        return all(
            key in stored and _agree_where_written(written[key], resolved[key], stored[key]) for key in keys
        )
    if isinstance(written, tuple) and isinstance(stored, tuple):
        return len(resolved) == len(stored) and all(map(_agree_where_written, written, resolved, stored))
    return bool(resolved == stored)
