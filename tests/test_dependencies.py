"""What the two distributions declare, and the versions that are pinned."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]


def by_name(lines):
    return {canonicalize_name(one.name): one.specifier for one in map(Requirement, lines)}


def declared(path):
    return by_name(tomllib.loads((ROOT / path).read_text())["project"]["dependencies"])


def lower_bounds(specifiers):
    return {bound.version for bound in specifiers if bound.operator == ">="}


def test_the_light_distribution_has_the_lower_bounds_that_ci_runs():
    full = declared("pyproject.toml")
    for name, specifiers in declared("deploy/edge/pyproject.toml").items():
        assert lower_bounds(specifiers) == lower_bounds(full[name]), name


def test_every_dependency_is_pinned_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = by_name(line for line in lines if not line.startswith("#"))
    for path in ("pyproject.toml", "deploy/edge/pyproject.toml"):
        for name, specifiers in declared(path).items():
            (pin,) = pins[name]
            assert pin.version in specifiers, name
