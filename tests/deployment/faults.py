"""A plug-in for a site's worker, which misbehaves in one round as the file COHORT.fault says.

It acts after the round is charged and before its reply is stored, which is the worst moment.
"""

import time

import numpy as np

from sottovoce.client.site import Site

_honest = Site._step


def _step(self, request, *rest):
    order = self.folder.path.with_suffix(".fault")
    kind, number = order.read_text().split() if order.exists() else ("", -1)
    reply = _honest(self, request, *rest)
    if int(number) != request.round + 1:
        return reply
    order.with_suffix(".reached").touch()
    while kind == "hold" and order.exists():
        time.sleep(0.05)
    return {name: value * np.float32("nan") for name, value in reply.items()} if kind == "nan" else reply


Site._step = _step
