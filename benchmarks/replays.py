"""Review flags and the wearer check, on actors whom the model has never heard.

    python benchmarks/replays.py CREMA-D SOUNDS WORK [--studio MANIFEST] [--plot FILE]

Three models are trained on CREMA-D's folds 0 and 1. The actors are those of the other folds, or of another
studio. Each is onboarded from three neutral clips that no replay uses. A replay strings an actor's pools of
ticks together, through the loop's own speaker filter, heads and flag detector. WORK keeps the models and the
pools between runs.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scenes
from replay_pools import SEXES, Heard, OwnSpeech, Pools, heard, partners

from sottovoce.audio.frontend import Floats
from sottovoce.edge.flags import FlagDetector, FlagRules
from sottovoce.edge.inference import TICK_SECONDS, run_heads
from sottovoce.edge.model_selector import load_model
from sottovoce.edge.onboarding import profile_of
from sottovoce.edge.recognition import Recogniser
from sottovoce.edge.speaker import speaker_model
from sottovoce.edge.wearer import WearerProfile
from sottovoce.protocol.devices import MARGIN
from sottovoce.runtime.bundle import Bundle

TICKS_A_MINUTE = 60 // TICK_SECONDS
MARGINS = (0.2, 0.3, 0.4, 0.6, 0.8)  # the steps that staff can choose


@dataclass(frozen=True)
class Scene:
    """Each part draws evenly on some pools. A flag in ``calm`` is false, and ``angry`` should raise one."""

    before: tuple[str, ...] = ()  # ten minutes that come first
    calm: tuple[str, ...] = ()
    angry: tuple[str, ...] = ()
    calm_minutes: int = 40
    angry_minutes: int = 20
    onboarding: str = "near"


def beside(theirs: str) -> Scene:
    """Another voice talks half the time: a tick is the wearer's, theirs, or both in turn."""
    calm, angry = ((own, theirs, f"{own} and {theirs}") for own in ("calm", "angry"))
    return Scene(calm=calm, angry=angry)


ALONE = "Alone: two calm hours, then eight angry minutes"
FAR = "In noise and a room, onboarded there"
HAPPY = "Happy for two hours"
SCENES = {
    ALONE: Scene(calm=("calm",), angry=("angry",), calm_minutes=120, angry_minutes=8),
    FAR: Scene(calm=("far calm",), angry=("far angry",), calm_minutes=120, onboarding="room"),
    "In noise and a room, onboarded elsewhere": Scene(calm=("far calm",), angry=("far angry",)),
    **{f"A calm voice half the time, {sex} sex": beside(f"{sex} calm") for sex in SEXES},
    **{f"An angry voice half the time, {sex} sex": beside(f"{sex} angry") for sex in SEXES},
    "An angry television while the wearer is out, same sex": Scene(calm=("same television",)),
    **{
        f"An angry television as the wearer leaves, {sex} sex": Scene(("calm",), (f"{sex} television",))
        for sex in SEXES
    },
    HAPPY: Scene(("calm",), ("is happy",), calm_minutes=120),
    "Whispering": Scene(("calm",), ("whispers",), calm_minutes=20),
    "Laughing": Scene(("calm",), ("laughs",), calm_minutes=20),
    "Angry, with no calm talk before": Scene(angry=("angry",)),
    "Angry three ticks in four": Scene(("calm",), angry=("angry", "angry", "angry", "calm")),
}


@dataclass(frozen=True, eq=False)
class Replay:
    """One actor in one scene, after the speaker filter, which is the same for every model."""

    ticks: list[OwnSpeech | None]
    angry_from: int
    onboarding: list[Floats]


def filtered(actor: Heard, pools: Pools, scene: Scene, model: Bundle, rng: np.random.Generator) -> Replay:
    """Draw a scene's ticks, and keep what the speaker filter takes for the wearer's."""
    takes = actor.onboardings[scene.onboarding]
    recogniser = Recogniser(speaker_model(), profile_of([take[speaker_model().digest] for take in takes]))
    ticks: list[OwnSpeech | None] = []
    angry_from = 0
    parts = (scene.before, 10), (scene.calm, scene.calm_minutes), (scene.angry, scene.angry_minutes)
    for names, minutes in parts:
        angry_from = len(ticks)
        for which, place in rng.random((minutes * TICKS_A_MINUTE if names else 0, 2)).tolist():
            pool = pools[names[int(which * len(names))]]
            tick = pool[int(place * len(pool))]
            if tick is None:
                ticks.append(None)
                continue
            time = len(ticks) * TICK_SECONDS
            own = recogniser.own_segments(time, tick.speech.talk, tick.speech.modulation_db)
            ticks.append(tick.encoded(own, model.scorer))
    return Replay(ticks, angry_from, [take[model.encoder_digest] for take in takes])


def outcome(replay: Replay, model: Bundle, rules: FlagRules) -> tuple[bool, float]:
    """Return whether a false flag rose, and the minutes of anger until a new flag, or NaN if none rose."""
    threshold = rules.threshold(WearerProfile.of(model.scorer, replay.onboarding).baseline)
    distinct = {tick for tick in replay.ticks if tick is not None}
    excesses = {tick: run_heads(model.scorer, tick.embeddings).agitation - threshold for tick in distinct}
    detector = FlagDetector(rules)
    false = False
    for number, tick in enumerate(replay.ticks):
        was_up = detector.raised
        detector.add(number * TICK_SECONDS, excesses.get(tick), tick.modulation_db if tick else None)
        if detector.raised and not was_up:
            if number >= replay.angry_from:
                return false, (number + 1 - replay.angry_from) / TICKS_A_MINUTE
            false = True
    return false, np.nan


@dataclass(frozen=True, eq=False)
class Result:
    """One scene under some rules."""

    flagged: np.ndarray  # each model's percentage of the actors
    false: np.ndarray
    minutes: float  # the median, over all that were flagged

    @classmethod
    def of(cls, replays: Sequence[Replay], models: Sequence[Bundle], rules: FlagRules) -> "Result":
        """Run every replay with every model."""
        outcomes = np.array([[outcome(replay, model, rules) for replay in replays] for model in models])
        false, minutes = outcomes.transpose(2, 0, 1)
        found = np.isfinite(minutes)
        median = float(np.median(minutes[found])) if found.any() else np.nan
        return cls(100 * found.mean(axis=1), 100 * false.mean(axis=1), median)


def spread(percentages: np.ndarray) -> str:
    """Write the models' mean, and their range if they differ."""
    low, high = percentages.min(), percentages.max()
    return f"{percentages.mean():.0f}%" + (f" ({low:.0f} to {high:.0f})" if low < high else "")


def row(name: str, scene: Scene, result: Result) -> str:
    """Return one line of the table."""
    flagged = spread(result.flagged) if scene.angry else ""
    false = spread(result.false) if scene.calm else ""
    minutes = f"{result.minutes:.1f}" if scene.angry else ""
    return f"| {name} | {flagged} | {false} | {minutes} |"


def plot_trade_off(results: dict[str, list[Result]], path: Path) -> None:
    """Draw the episodes that are flagged against the happy wearers who are, with a point for each margin."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    happy = [result.false.mean() for result in results[HAPPY]]
    for name, label, marker in ((ALONE, "Eight minutes, near", "o"), (FAR, "In noise and a room", "s")):
        flagged = [result.flagged.mean() for result in results[name]]
        axes.plot(happy, flagged, marker=marker, label=label)
    for margin, across in zip(MARGINS, happy, strict=True):
        axes.axvline(across, color="0.3" if margin == MARGIN else "0.85", linestyle=":", zorder=0)
    margins = axes.secondary_xaxis("top")
    margins.set_xticks(happy, [f"{margin:g}" for margin in MARGINS])
    margins.set_xlabel(f"Margin (the default is {MARGIN:g})")
    axes.set(xlabel="Happy wearers flagged (%)", ylabel="Angry wearers flagged (%)", ylim=(0, 102))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    """Measure, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("corpus", "sounds", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--folds", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--studio", type=Path, help="a manifest of actors, in place of the folds")
    parser.add_argument("--models", type=Path, nargs="+", help="bundles, in place of the three")
    parser.add_argument("--plot", type=Path, help="where to draw the trade-off")
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    folds = scenes.folds_of(options.corpus)
    trained = (scenes.model_on(scenes.TRAINING_FOLDS, folds, options.work, draw) for draw in range(3))
    models = [load_model(path) for path in options.models or trained]
    actors = scenes.actors_in([person for fold in options.folds for person in folds[fold]])
    if options.studio:
        actors = scenes.actors_of(options.studio)
    every = {
        one: heard(one, partners(one, actors), options.sounds, models[0], options.work) for one in actors
    }
    pools = {one: dict(every[one].pools) for one in actors}
    for one in actors:
        for sex, other in zip(SEXES, partners(one, actors), strict=True):
            pools[one] |= {f"{sex} {name}": pool for name, pool in every[other].pools.items()}
    print(f"{len(actors)} actors.\n\n| Replay | Flagged | False | Minutes to flag |\n|---|---|---|---|")
    rng = np.random.default_rng(0)
    by_margin = {}
    for name, scene in SCENES.items():
        replays = [filtered(every[one], pools[one], scene, models[0], rng) for one in actors]
        print(row(name, scene, Result.of(replays, models, FlagRules())), flush=True)
        if options.plot and name in (ALONE, FAR, HAPPY):
            by_margin[name] = [Result.of(replays, models, FlagRules(margin=margin)) for margin in MARGINS]
    if options.plot:
        plot_trade_off(by_margin, options.plot)


if __name__ == "__main__":
    main()
