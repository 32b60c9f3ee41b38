"""Benchmarks. This file makes them a package, since Opacus installs another of the same name."""
