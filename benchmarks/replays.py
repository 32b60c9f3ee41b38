"""Review flags and the wearer check, on CREMA-D actors whom the model has never heard.

    python benchmarks/replays.py CREMA-D SOUNDS WORK [--folds 2 3 4]

Each actor is onboarded twice, from three neutral clips that their replays then leave out. The ticks come
from the pools of ``scenes.py``, and go through the loop's own monitor. Settings were chosen on folds 0 and
1. WORK keeps the models and the gate's decisions between runs.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scenes import ANGRY, CALM, clips_of, folds_of, heard_in, model_without, pools_of, samples_of
from sklearn.metrics import roc_auc_score

from sottovoce.corpora.cohort import Participant
from sottovoce.edge.choice import Fitted, load_model
from sottovoce.edge.inference import TICK_SECONDS, Inference
from sottovoce.edge.monitor import PAPER_THRESHOLD, Monitor, Review, Rules, Tick
from sottovoce.edge.onboarding import CALM_LIMIT, RECORDINGS
from sottovoce.edge.wearer import DRIFT_LIMIT, Drift, Wearer
from sottovoce.protocol.devices import MARGIN
from sottovoce.runtime.bundle import Bundle

ONBOARDINGS = 2
CALM_TICKS, ANGRY_TICKS = 120 * 60 // TICK_SECONDS, 45 * 60 // TICK_SECONDS
CHECKED = Rules(wearer_check=True)
# The pools that each of the two parts draws on evenly. "their" is another actor's, and "silence" is empty.
SCENES = {
    "Neutral, then angry": (["calm"], ["angry"]),
    "With noise and gain": (["noisy calm"], ["noisy angry"]),
    "Speech in one tick of four": (["calm", *["silence"] * 3], ["angry", *["silence"] * 3]),
    "Any other emotion, then angry": (["others"], ["angry"]),
    "A calm voice talks half the time": (["calm", "their calm"], ["angry", "their calm"]),
    "An angry voice talks half the time": (["calm", "their angry"], ["angry", "their angry"]),
}
WITH_CHECK = [name for number, name in enumerate(SCENES) if number not in (2, 3)]


@dataclass(frozen=True)
class Trial:
    """One onboarding of one actor, with the pools that its replays may use."""

    fitted: Fitted
    pools: dict[str, list[Inference | None]]


@dataclass(frozen=True)
class Outcome:
    """One replay. The peaks are those of the median, over the baseline."""

    false_flag: bool
    minutes_to_flag: float | None  # None also where the flag was up before the anger began
    calm_peak: float
    angry_peak: float


def trials_of(people: list[Participant], model: Bundle, noise: Path, work: Path) -> Iterator[Trial]:
    """Yield each actor's onboardings. A clip that onboarding would reject is replaced, as at a clinic."""
    pools = [pools_of(person, model.scorer, noise, work) for person in people]
    for index, person in enumerate(people):
        rng = np.random.default_rng(int(person.id))
        heard = {clip: heard_in(samples_of(clip), model.scorer, work) for clip in clips_of(person, CALM)}
        calm = [clip for clip, one in heard.items() if one and one.agitation <= CALM_LIMIT]
        order = rng.permutation(len(calm))
        for number, chosen in enumerate(order[: ONBOARDINGS * RECORDINGS].reshape(-1, RECORDINGS)):
            used = {calm[at] for at in chosen}
            wearer = Wearer.of(model.scorer, [heard[clip].embeddings for clip in used])
            own = {
                name: [t.heard for t in ticks if not t.clips & used] for name, ticks in pools[index].items()
            }
            other = pools[(index + 1 + number) % len(people)]
            theirs = {f"their {name}": [t.heard for t in ticks] for name, ticks in other.items()}
            yield Trial(Fitted(model, wearer, ""), own | theirs | {"silence": [None]})


def replayed(trial: Trial, scene: str, rules: Rules, rng: np.random.Generator) -> Outcome:
    """Run two calm hours and then 45 angry minutes through the monitor."""
    monitor, ticks = Monitor(rules, Review(), Drift()), []
    monitor.use(trial.fitted)
    for names, count in zip(SCENES[scene], (CALM_TICKS, ANGRY_TICKS), strict=True):
        for which, place in zip(rng.integers(len(names), size=count), rng.random(count), strict=True):
            pool = trial.pools[names[which]]
            ticks.append(monitor.judge(len(ticks) * TICK_SECONDS, pool[int(place * len(pool))]))

    def peak(part: Sequence[Tick]) -> float:
        return max((t.median for t in part if t.median is not None), default=0) - trial.fitted.wearer.baseline

    calm, angry = ticks[:CALM_TICKS], ticks[CALM_TICKS:]
    first = next((at for at, tick in enumerate(angry) if tick.flag and not calm[-1].flag), None)
    minutes = None if first is None else (first + 1) * TICK_SECONDS / 60
    return Outcome(any(tick.flag for tick in calm), minutes, peak(calm), peak(angry))


def row(name: str, outcomes: list[Outcome]) -> str:
    """Return one line of the table of flags."""
    minutes = [one.minutes_to_flag for one in outcomes if one.minutes_to_flag is not None]
    peaks = [one.calm_peak for one in outcomes] + [one.angry_peak for one in outcomes]
    auc = roc_auc_score([0] * len(outcomes) + [1] * len(outcomes), peaks)
    timing = "{:.0f}, {:.0f}".format(*np.percentile(minutes, [50, 90])) if minutes else ""
    false = np.mean([one.false_flag for one in outcomes])
    return f"| {name} | {len(minutes) / len(outcomes):.0%} | {false:.0%} | {timing} | {auc:.3f} |"


def print_flags(trials: list[Trial]) -> None:
    """Print each scene's flags, and the first scene's ROC curve."""
    rng, first = np.random.default_rng(0), next(iter(SCENES))
    cases = {scene: (scene, Rules()) for scene in SCENES}
    cases[f"{first}; fixed threshold"] = (first, Rules(fixed_threshold=PAPER_THRESHOLD))
    cases |= {f"{scene}; wearer check": (scene, CHECKED) for scene in WITH_CHECK}
    print("| Replay | Flagged | False flags | Minutes to flag: median, 90th percentile | Episode AUC |")
    outcomes = {}
    for name, (scene, rules) in cases.items():
        outcomes[name] = [replayed(trial, scene, rules, rng) for trial in trials]
        print(row(name, outcomes[name]), flush=True)
    print("\n| Margin | Angry parts over it | Calm parts over it |")
    for margin in (0.1, 0.2, 0.3, MARGIN, 0.6, 0.8, 1.2):
        angry, calm = np.mean(
            [(o.angry_peak > margin, o.calm_peak > margin) for o in outcomes[first]], axis=0
        )
        print(f"| {margin} | {angry:.0%} | {calm:.0%} |")


def print_check(trials: list[Trial]) -> None:
    """Print the share of ticks that the wearer check leaves out, and of trials whose drift is too large."""
    print("\n| Pool | Ticks left out | Trials with drift over the limit |")
    left_out, drifted = defaultdict(list), defaultdict(list)
    for trial in trials:
        wearer = trial.fitted.wearer
        for name, pool in trial.pools.items():
            if heard := [one for one in pool if one]:
                left_out[name].append(np.mean([not wearer.sounds_like(one) for one in heard]))
            if calm := [one.trait for one in heard if one.agitation <= wearer.threshold]:
                drifted[name].append(wearer.distance(np.mean(calm, axis=0)) > DRIFT_LIMIT)
    for name, shares in left_out.items():
        drift = f"{np.mean(drifted[name]):.0%}" if name.endswith("calm") else ""
        print(f"| {name} | {np.mean(shares):.0%} | {drift} |")


def rejected(people: list[Participant], emotions: tuple[str, ...], model: Bundle, work: Path) -> list[bool]:
    """Say of each clip whether onboarding would call it agitated."""
    clips = (clip for person in people for clip in clips_of(person, emotions))
    heard = (heard_in(samples_of(clip), model.scorer, work) for clip in clips)
    return [one.agitation > CALM_LIMIT for one in heard if one]


def main() -> None:
    """Measure, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("corpus", "sounds", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--folds", type=int, nargs="+", default=[2, 3, 4])
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    folds, trials, refusals = folds_of(options.corpus), [], defaultdict(list)
    for fold in options.folds:
        model = load_model(model_without(fold, folds, options.work))
        trials += trials_of(folds[fold], model, options.sounds, options.work)
        for emotions in (CALM, ANGRY):
            refusals[emotions] += rejected(folds[fold], emotions, model, options.work)
    print(f"{len(trials)} onboardings of {len(trials) // ONBOARDINGS} actors.")
    print(f"Onboarding rejects {np.mean(refusals[CALM]):.1%} of neutral clips,", end=" ")
    print(f"and {np.mean(refusals[ANGRY]):.0%} of angry ones.\n")
    print_flags(trials)
    print_check(trials)


if __name__ == "__main__":
    main()
