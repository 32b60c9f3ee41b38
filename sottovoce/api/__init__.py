"""The Python API, which ``docs/python.md`` describes.

Importing it loads neither torch nor pandas. ``Scorer`` needs no pandas, and needs torch only for a pretrained
encoder.
"""

from sottovoce.api.jobs import compare, embed, evaluate, load_study, score, simulate
from sottovoce.api.results import Comparison, Run
from sottovoce.api.scorer import Score, Scorer
from sottovoce.errors import SottovoceError

__all__ = [  # noqa: RUF022 (the manual keeps this order)
    "load_study",
    "simulate",
    "evaluate",
    "compare",
    "score",
    "embed",
    "Run",
    "Comparison",
    "Scorer",
    "Score",
    "SottovoceError",
]
