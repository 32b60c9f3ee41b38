"""From samples to a score on one thread, beside the paper's pipeline with the same weights."""

import io
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.audio.vad import CHUNK_SAMPLES, voiced_chunks
from sottovoce.bench.measuring import Measured, check_same, require, side_by_side
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.edge.inference import TASK, TICK_SAMPLES, Inference, infer, run_heads
from sottovoce.methods.build import build_learner
from sottovoce.models.export import exported
from sottovoce.models.voice import VoiceModel
from sottovoce.resolver import load_study, resolve
from sottovoce.runtime.bundle import read_bundle
from sottovoce.runtime.scorer import Scorer
from sottovoce.study.schema import Study

_CLIPS = 32
# INT8 activations are coarse in a net with GroupNorm. Unrelated embeddings would be 1.4 apart.
_EMBEDDING_TOLERANCE, _SCORE_TOLERANCE = 0.8, 0.1


def measure_tick(*, turns: int = 25) -> Measured:
    """Time the paper's tick, which hears one 640 ms window; and apart from it, our gate and default tick."""
    require("ai_edge_quantizer", "ai-edge-quantizer")
    from sottovoce.bench.tick_peer import StockEncoder, StockFrontEnd

    papers = load_study("mp-ib", {})
    plain = papers.model.model_copy(update={"fusion": False, "dynamic_precision": False})
    model, scorer = _untrained(papers.model_copy(update={"model": plain}))
    default, front_end = _untrained(resolve(Study()))[1], StockFrontEnd(scorer.front_end)
    ticks = _synthetic_ticks()
    length = (scorer.front_end.window_frames - 1) * scorer.front_end.hop_samples
    clips = [tick[SAMPLE_RATE : SAMPLE_RATE + length] for tick in ticks]
    encoder = StockEncoder(model.encoder, np.concatenate([front_end(clip) for clip in clips]))
    voiced = np.ones(-(-TICK_SAMPLES // CHUNK_SAMPLES), bool)

    def ours(samples: Floats) -> Inference | None:
        return infer(scorer, samples, voiced)

    def theirs(samples: Floats) -> Floats:
        return scorer.members[0].heads.read(encoder(front_end(samples))).scores[TASK]

    _check([ours(clip) for clip in clips], [run_heads(scorer, encoder(front_end(c))[None]) for c in clips])
    sides = {"ours": _over(ours, clips), "paper_pipeline": _over(theirs, clips)}
    apart: dict[str, Callable[[Floats], object]] = {
        "gate": voiced_chunks,
        "default_model": lambda samples: infer(default, samples, voiced),
    }
    with threadpool_limits(1):
        seconds = side_by_side(sides, turns=turns)
        whole = side_by_side({name: _over(side, ticks) for name, side in apart.items()}, turns=3)
    return Measured(
        {"tick_vs_paper_pipeline": seconds["paper_pipeline"] / seconds["ours"]},
        {f"{name}_ms_a_window": 1000 * taken / _CLIPS for name, taken in seconds.items()}
        | {f"{name}_ms_for_5_s": 1000 * taken / _CLIPS for name, taken in whole.items()},
    )


def _untrained(study: Study) -> tuple[VoiceModel, Scorer]:
    model = build_learner(study, [TASK]).model
    bundle = exported([model], study, privacy={}, about={})
    return model, read_bundle(io.BytesIO(bundle), "The benchmark's model").scorer


def _synthetic_ticks() -> list[Floats]:
    rng = np.random.default_rng(0)
    sounds = [speak(random_voice(rng), State(agitation=clip % 5), 5, rng) for clip in range(_CLIPS)]
    return [np.resize(0.5 * sound / np.abs(sound).max(), TICK_SAMPLES).astype(np.float32) for sound in sounds]


def _over(side: Callable[[Floats], object], sounds: list[Floats]) -> Callable[[], object]:
    return lambda: [side(sound) for sound in sounds]


def _check(ours: list[Inference | None], theirs: list[Inference]) -> None:
    sides = [[heard for heard in side if heard] for side in (ours, theirs)]
    embeddings = [np.array([heard.embeddings for heard in side]) for side in sides]
    # Every embedding is near the mean one, so only what is left without it tells two models apart.
    centred = [side - side.mean(axis=0) for side in embeddings]
    check_same("The INT8 encoder", centred[0], centred[1], tolerance=_EMBEDDING_TOLERANCE)
    scores = [[getattr(heard, TASK) for heard in side] for side in sides]
    check_same("The paper's pipeline", scores[0], scores[1], tolerance=_SCORE_TOLERANCE)
