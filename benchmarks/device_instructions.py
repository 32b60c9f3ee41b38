"""A tick's instructions on an emulated Cortex-A53, and the share of a Pi Zero 2 W's core that they imply.

    python benchmarks/device_instructions.py MODEL [--ticks 3] [--qemu qemu-aarch64]

It needs `.ci/arm`'s set-up, gcc, and the `qemu-aarch64` of Debian 12's qemu-user, which takes plugins.
The ticks are those of `edge bench`, whose readings of the CPU clock mark where each part begins and ends.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from sottovoce.edge.inference import TICK_SECONDS

ROOT = Path(__file__).resolve().parents[1]
ARM = ROOT / ".venv" / "arm"
HERTZ = 1e9
# The core can issue two instructions a cycle, in order; it stalls on vectors and on memory.
CYCLES_AN_INSTRUCTION = 1, 3
PLUGIN = r"""
#include <stdint.h>
#include <stdio.h>
int qemu_plugin_version = 1;
static uint64_t count;
size_t qemu_plugin_tb_n_insns(void *);
void qemu_plugin_register_vcpu_tb_exec_inline(void *, int, void *, uint64_t);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void *);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t, void *);
static void translated(uint64_t id, void *block) {
    qemu_plugin_register_vcpu_tb_exec_inline(block, 0, &count, qemu_plugin_tb_n_insns(block));
}
static void called(uint64_t id, unsigned core, int64_t number, uint64_t clock) {
    if (number == 113 && clock == 2) fprintf(stderr, "instructions %lu\n", count);  /* the CPU clock */
}
int qemu_plugin_install(uint64_t id) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
    qemu_plugin_register_vcpu_syscall_cb(id, called);
    return 0;
}
"""


def main() -> None:
    """Count, and print a line for each kind of tick."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ticks", type=int, default=3)
    parser.add_argument("--qemu", default="qemu-aarch64")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        plugin = Path(scratch, "count.so")
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-xc", "-o", plugin, "-"], input=PLUGIN.encode(), check=True
        )
        emulator = [options.qemu, "-cpu", "cortex-a53", "-L", ARM / "root", "-plugin", plugin]
        bench = ["-m", "sottovoce", "edge", "bench", "--model", options.model, "--ticks", str(options.ticks)]
        done = subprocess.run(
            [*emulator, ARM / "python/bin/python3.11", "-P", *bench],
            env=os.environ | {"PYTHONPATH": f"{ROOT}:{ARM / 'site'}"},
            capture_output=True,
            text=True,
            check=True,
        )
    marks = [int(line.split()[1]) for line in done.stderr.splitlines() if line.startswith("instructions ")]
    parts = np.diff(np.reshape(marks, (2, options.ticks, 3))).mean(axis=1)
    for name, (vad, rest) in zip(("Speech", "A quiet room"), parts, strict=True):
        low, high = ((vad + rest) * cycles / (HERTZ * TICK_SECONDS) for cycles in CYCLES_AN_INSTRUCTION)
        print(
            f"{name}: {(vad + rest) / 1e6:.0f} million instructions a tick, {vad / 1e6:.0f} in the VAD; "
            f"{low:.1%} to {high:.1%} of a core"
        )


if __name__ == "__main__":
    main()
