"""The sites, the studies and their budgets at a glance, as data and as text.

``server status --json`` has ``version`` (1), ``time``, ``address``, ``certificate_until``, ``service``
(``null`` unless running; its ``page`` is the link to the status page), ``trouble`` (``null`` unless a process
keeps ending), ``sites`` and ``studies``.

A site has ``name``, ``last_seen``, ``trouble`` and ``state``: ``invited``, ``online``, ``offline``,
``cannot work``, ``other release`` or ``revoked``.

A study has:

- ``name``, ``hash``, ``folder``, ``synthetic``, ``quorum``, ``message``, and ``files`` once it has finished.
- ``state``: ``queued`` until it has sites to run with, then ``running``, ``paused``, ``cancelled`` or
  ``finished``. ``activity`` says more: ``awaiting approval``, ``preparing``, ``waiting for sites`` or
  ``finishing``, and otherwise the state again.
- ``rounds``, and ``rounds_done``, which is ``rounds_trained`` plus ``rounds_lost``. ``open_round`` names a
  round that has been asked for and is not over, or is ``null``.
- ``epsilon``, and ``epsilon_spent``: the most that a site has paid, with lost and open rounds. Both are
  ``null`` with no guarantee. Secure aggregation adds ``trusted_epsilon``, ``trusted_epsilon_spent`` and
  ``assumption``.
- ``sites``: ``name``, ``standing`` and ``rounds``.
"""

import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from sottovoce.net.supervision import running, service_fault
from sottovoce.protocol.sites import printable
from sottovoce.resolver import parse_offered
from sottovoce.server.checkpoints import CHECKPOINT, RoundCounts
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.site_states import Condition, SiteState, SiteStates
from sottovoce.server.study_queue import Job, StudyQueue, StudyState
from sottovoce.strategies.federation import least_quorum
from sottovoce.study.errors import SettingError

_STATUS_VERSION = 1


def status_of(folder: CoordinatorFolder) -> dict[str, Any]:
    """Return JSON data. An epsilon is ``None`` where there is no guarantee, or the study is unreadable."""
    service = running(folder.run)
    states = SiteStates(folder).all(is_serving=service is not None)
    queue = StudyQueue(folder)
    first = queue.next() if service else None
    return {
        "version": _STATUS_VERSION,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "address": folder.route().address,
        "certificate_until": folder.expiry().date().isoformat(),
        "service": service,
        "trouble": service_fault(service),
        "sites": [_site(name, state) for name, state in states.items()],
        "studies": [
            _study(job, states, first is not None and job.hash == first.hash) for job in queue.jobs()
        ],
    }


def result_names(job: Job) -> list[str]:
    """Return the names of a finished study's files."""
    if job.state is not StudyState.FINISHED:
        return []
    files = (path.name for path in job.folder.glob("[!.]*") if path.is_file())
    return sorted(name for name in files if name != CHECKPOINT)


def status_text(status: dict[str, Any]) -> str:
    """Return the status for a terminal."""
    service = status["service"]
    activity = f"running; status page at {service['page']}" if service else "not running"
    lines = [
        f"{status['address']}: {status['trouble'] or activity}",
        f"Certificate valid until {status['certificate_until']}.",
        "Sites:" if status["sites"] else "No site yet. Run sottovoce server invite NAME.",
    ]
    for site in status["sites"]:
        trouble = f". {site['trouble']}" if site["trouble"] else ""
        lines.append(f"  {site['name']:<32} {site['state']}{trouble}")
    lines.append("Studies:" if status["studies"] else "No study yet. Run sottovoce server submit STUDY.")
    for study in status["studies"]:
        lines.append(f"  {study['name']} ({study['hash']}): {study['activity']}, {rounds_text(study)}")
        lines += [f"    {text}" for text in (budget_text(study), message_text(study)) if text]
        for site in study["sites"]:
            lines.append(f"    {site['name']:<30} in {site['rounds']:,} rounds; {site['standing']}")
    return "\n".join(printable(line, limit=5000) for line in lines)


def rounds_text(study: dict[str, Any]) -> str:
    """Say how far a study has come."""
    if "unreadable" in study:
        return f"{study['rounds_done']:,} rounds done; {study['unreadable']}."
    counts = RoundCounts(planned=study["rounds"], trained=study["rounds_trained"], lost=study["rounds_lost"])
    if study["open_round"]:
        return f"{counts}. {study['open_round']} is open, and counts as paid for."
    return f"{counts}."


def budget_text(study: dict[str, Any]) -> str:
    """Say what a study has cost."""
    if "unreadable" in study:
        return ""
    if study["epsilon"] is None:
        return "It has no DP guarantee."
    paid = "Each site has paid at most"
    if "trusted_epsilon" not in study:
        return f"{paid} epsilon {_spent(study['epsilon_spent'], study['epsilon'])}."
    trusted = _spent(study["trusted_epsilon_spent"], study["trusted_epsilon"])
    no_trust = _spent(study["epsilon_spent"], _rounded_up(study["epsilon"]))
    return f"{paid} trusted epsilon {trusted} and no-trust epsilon {no_trust}. {study['assumption']}"


def message_text(study: dict[str, Any]) -> str:
    """Return a study's last news, unless that only counts its rounds."""
    if study["state"] == StudyState.PAUSED:
        return f"When it paused: {study['message']}"
    return "" if study["activity"] == StudyState.RUNNING else study["message"]


def _site(name: str, state: SiteState) -> dict[str, Any]:
    last_seen = datetime.fromtimestamp(state.last_seen, UTC).isoformat(timespec="seconds")
    return {
        "name": name,
        "state": state.condition.value,
        "trouble": state.trouble,
        "last_seen": last_seen if state.last_seen else None,
    }


def _study(job: Job, states: Mapping[str, SiteState], is_in_hand: bool) -> dict[str, Any]:
    """Describe a study. ``is_in_hand`` says that it is the one that the runner is working on."""
    progress = job.progress
    used = progress.get("used", {})
    names = {*used, *progress.get("standings", {})}
    if job.open:
        names |= {name for name, state in states.items() if state.condition is not Condition.REVOKED}
    rounds_done = progress.get("rounds_done", 0)
    rounds_lost = progress.get("rounds_lost", 0)
    return {
        "name": job.name,
        "hash": job.hash,
        "state": job.state.value,
        "activity": _activity(job, states, is_in_hand),
        "message": job.message,
        "folder": str(job.folder),
        "files": result_names(job),
        "synthetic": job.rules.synthetic,
        "quorum": job.rules.quorum,
        "rounds_done": rounds_done,
        "rounds_trained": rounds_done - rounds_lost,
        "rounds_lost": rounds_lost,
        "open_round": progress.get("open_round"),
        **_plan(job),
        "sites": [
            {"name": name, "standing": _standing(job, name, states, is_in_hand), "rounds": used.get(name, 0)}
            for name in sorted(names)
        ],
    }


def _activity(job: Job, states: Mapping[str, SiteState], is_in_hand: bool) -> str:
    if job.state not in (StudyState.QUEUED, StudyState.RUNNING):
        return job.state.value
    if job.rules.finish:
        return "finishing"
    if "rounds_done" in job.progress:  # it has begun
        if not is_in_hand:
            return StudyState.QUEUED.value
        return "waiting for sites" if job.progress.get("is_waiting") else job.state.value
    joined = [state for state in states.values() if state.has_joined]
    if not joined or any(state.decision(job.offer.study) is None for state in joined):
        return "awaiting approval"
    if not is_in_hand:
        return StudyState.QUEUED.value
    approved = [state for state in joined if state.decision(job.offer.study)]
    all_online = all(state.condition is Condition.ONLINE for state in approved)
    return "preparing" if all_online and len(approved) >= job.rules.quorum else "waiting for sites"


def _standing(job: Job, site: str, states: Mapping[str, SiteState], is_in_hand: bool) -> str:
    """Say how a site stands. What the gateway knows comes first, since the runner may be held up."""
    last_answer = job.progress.get("standings", {}).get(site)
    if job.state is StudyState.FINISHED:
        return "took part" if job.progress.get("used", {}).get(site) else "took no part"
    state = states[site]
    is_approved = state.decision(job.offer.study)
    obstacle = state.obstacle(job.offer.study)
    if obstacle:
        return f"approved, but {obstacle}" if is_approved else obstacle.reason
    if is_in_hand and last_answer:
        return last_answer
    return "approved" if is_approved else "online"


def _plan(job: Job) -> dict[str, Any]:
    """Return the rounds and the budget. Neither is known of a study whose settings cannot be read."""
    try:
        study = parse_offered(json.loads(job.offer.settings))
    except SettingError as error:
        fault = f"this version cannot read its settings: {error} Upgrade Sottovoce"
        return {"rounds": None, "epsilon": None, "epsilon_spent": None, "unreadable": fault}
    progress = job.progress
    has_guarantee = math.isfinite(study.privacy.epsilon) and study.seed is None
    plan: dict[str, Any] = {
        "quorum": least_quorum(study, job.rules.quorum),
        "rounds": sum(stage_run.stage.rounds for stage_run in study.stage_runs()),
        "epsilon": study.privacy.epsilon if has_guarantee else None,
        "epsilon_spent": progress.get("epsilon_spent", 0.0) if has_guarantee else None,
    }
    if has_guarantee and study.privacy.shares_noise:
        plan["epsilon"] = progress["no_trust_epsilon"]
        plan["trusted_epsilon"] = _rounded_up(progress.get("trusted_epsilon", study.privacy.epsilon))
        plan["trusted_epsilon_spent"] = progress.get("trusted_epsilon_spent", 0.0)
        plan["assumption"] = progress["assumption"]
    return plan


def _rounded_up(epsilon: float) -> float:
    return math.ceil(epsilon * 100) / 100


def _spent(spent: float, planned: float) -> str:
    return f"{min(_rounded_up(spent), planned):.2f} of {planned:g}"
