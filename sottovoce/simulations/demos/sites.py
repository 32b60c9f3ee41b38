"""Starts ``sottovoce.demos.sites``."""

import runpy

if __name__ == "__main__":
    runpy.run_module("sottovoce.demos.sites", run_name="__main__")
