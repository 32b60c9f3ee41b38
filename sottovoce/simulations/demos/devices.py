"""Starts ``sottovoce.demos.devices``."""

import runpy

if __name__ == "__main__":
    runpy.run_module("sottovoce.demos.devices", run_name="__main__")
