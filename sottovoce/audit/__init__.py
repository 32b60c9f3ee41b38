"""Tests of the privacy mechanism, on synthetic people and through the ClientApp that a site runs."""
