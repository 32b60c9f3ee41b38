"""The sites, the studies and their budgets at a glance: as data, as text and as a page.

``server status --json`` has ``version`` (1), ``time``, ``address``, ``certificate_until``, ``service``
(``null`` unless running), ``trouble`` (``null`` unless a process keeps ending), and:

- ``sites``: ``name``, ``state`` (``invited``, ``online``, ``offline`` or ``revoked``) and ``last_seen``.
- ``studies``: ``name``, ``hash``, ``state`` (``queued``, ``running``, ``paused``, ``cancelled`` or
  ``finished``), ``message``, ``folder``, ``synthetic``, ``quorum``, ``rounds``, ``rounds_done``, ``epsilon``,
  ``epsilon_spent`` (the most that the finished rounds cost a site; both are ``null`` with no guarantee), and
  ``sites``: ``name``, ``standing`` and ``rounds``. Secure aggregation adds ``trusted_epsilon``,
  ``trusted_epsilon_spent`` and ``assumption``.
"""

import json
import math
import time
from datetime import UTC, datetime
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from sottovoce.net.supervision import running, service_fault
from sottovoce.protocol.sites import printable
from sottovoce.resolver import parse_offered
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.presence import Presence
from sottovoce.server.roster import Member, Roster
from sottovoce.server.study_queue import Job, State, StudyQueue
from sottovoce.study.errors import SettingError

_STATUS_VERSION = 1
_SILENT_SECONDS = 45  # a site that is up calls at least every 25 s


def status_of(folder: CoordinatorFolder) -> dict[str, Any]:
    """Return JSON data. An epsilon is ``None`` where there is no guarantee, or the study is unreadable."""
    service = running(folder.run)
    sites = [_site(member, Presence(folder.run), service is not None) for member in Roster(folder).members()]
    states = {site["name"]: site["state"] for site in sites}
    return {
        "version": _STATUS_VERSION,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "address": folder.route().address,
        "certificate_until": folder.expiry().date().isoformat(),
        "service": service,
        "trouble": service_fault(service),
        "sites": sites,
        "studies": [_study(job, states) for job in StudyQueue(folder).jobs()],
    }


def status_text(status: dict[str, Any]) -> str:
    """Return the status for a terminal."""
    service = status["service"]
    lines = [
        f"{status['address']}: "
        + (status["trouble"] or (f"running; status page at {service['page']}" if service else "not running")),
        f"Certificate valid until {status['certificate_until']}.",
        "Sites:" if status["sites"] else "No site yet. Run sottovoce server invite NAME.",
        *(f"  {site['name']:<32} {site['state']}" for site in status["sites"]),
        "Studies:" if status["studies"] else "No study yet. Run sottovoce server submit STUDY.",
    ]
    for study in status["studies"]:
        lines.append(f"  {study['name']} ({study['hash']}): {study['state']}, {_summary(study)}")
        lines += [f"    {_message(study)}"] if study["message"] else []
        lines += [f"    {s['name']:<30} in {s['rounds']:,} rounds; {s['standing']}" for s in study["sites"]]
    return "\n".join(printable(line, limit=5000) for line in lines)


def status_page(status: dict[str, Any]) -> str:
    """Return a page that reloads itself and runs no script."""
    return _template().render(summary=_summary, message=_message, **status)


@cache
def _template() -> Template:
    pages = Environment(loader=PackageLoader("sottovoce.server"), autoescape=True, undefined=StrictUndefined)
    return pages.get_template("status.html")


def _site(member: Member, presence: Presence, up: bool) -> dict[str, Any]:
    seen = presence.seen(member.node).read() / 1e9 if member.node else 0
    online = "online" if up and time.time() - seen < _SILENT_SECONDS else "offline"
    return {
        "name": member.name,
        "state": "revoked" if member.revoked else online if member.key else "invited",
        "last_seen": datetime.fromtimestamp(seen, UTC).isoformat(timespec="seconds") if seen else None,
    }


def _study(job: Job, states: dict[str, str]) -> dict[str, Any]:
    """A study that waits asks nobody, so what a site last said to it may no longer hold."""
    waits = job.state not in (State.RUNNING, State.FINISHED)
    progress = job.progress
    return {
        "name": job.name,
        "hash": job.hash,
        "state": job.state.value,
        "message": job.message,
        "folder": str(job.folder),
        "synthetic": job.rules.synthetic,
        "quorum": job.rules.quorum,
        "rounds_done": progress.get("rounds_done", 0),
        **_plan(job),
        "sites": [
            {
                "name": name,
                "standing": f"{states.get(name)} now" if waits else standing,
                "rounds": progress.get("used", {}).get(name, 0),
            }
            for name, standing in sorted(progress.get("standings", {}).items())
        ],
    }


def _plan(job: Job) -> dict[str, Any]:
    """The rounds and the budget. Neither is known of a study that another version queued with more keys."""
    try:
        study, progress = parse_offered(json.loads(job.offer.settings)), job.progress
    except SettingError as error:
        fault = f"this version cannot read its settings: {error} Upgrade Sottovoce"
        return {"rounds": None, "epsilon": None, "epsilon_spent": None, "unreadable": fault}
    private = math.isfinite(study.privacy.epsilon) and study.seed is None
    plan = {
        "rounds": sum(stage_run.stage.rounds for stage_run in study.stage_runs()),
        "epsilon": study.privacy.epsilon if private else None,
        "epsilon_spent": progress.get("epsilon_spent", 0.0) if private else None,
    }
    if private and study.privacy.shares_noise:
        plan["epsilon"] = progress["no_trust_epsilon"]
        plan["trusted_epsilon"] = (
            math.ceil(progress.get("trusted_epsilon", study.privacy.epsilon) * 100) / 100
        )
        plan["trusted_epsilon_spent"] = progress.get("trusted_epsilon_spent", 0.0)
        plan["assumption"] = progress.get("assumption")
    return plan


def _summary(study: dict[str, Any]) -> str:
    if "unreadable" in study:
        return f"{study['rounds_done']:,} rounds done; {study['unreadable']}"
    return f"{study['rounds_done']:,} of {study['rounds']:,} rounds; {_budget(study)}"


def _message(study: dict[str, Any]) -> str:
    return f"{'When it paused: ' * (study['state'] == State.PAUSED)}{study['message']}"


def _budget(study: dict[str, Any]) -> str:
    if study["epsilon"] is None:
        return "no DP guarantee"
    cost = "finished rounds cost each site at most"
    if "trusted_epsilon" not in study:
        return f"{cost} epsilon {_spent(study['epsilon_spent'], study['epsilon'])}"
    trusted = _spent(study["trusted_epsilon_spent"], study["trusted_epsilon"])
    alone = _spent(study["epsilon_spent"], math.ceil(study["epsilon"] * 100) / 100)
    return f"{cost} trusted epsilon {trusted} and no-trust epsilon {alone}. {study['assumption'].rstrip('.')}"


def _spent(spent: float, planned: float) -> str:
    return f"{min(math.ceil(spent * 100) / 100, planned):.2f} of {planned:g}"
