"""A plug-in for a site's worker, which misbehaves in one round as the file COHORT.fault says.

It acts after the round is charged and before its reply is stored, which is the worst moment.
"""

import time

import numpy as np

from sottovoce.client.site import Site

_honest_reply = Site._noised_reply


def _noised_reply(self, part, aggregation, request, *rest):
    order = self.folder.path.with_suffix(".fault")
    kind, number = order.read_text().split() if order.exists() else ("", -1)
    reply = _honest_reply(self, part, aggregation, request, *rest)
    if int(number) != request.round + 1:
        return reply
    order.with_suffix(".reached").touch()
    while kind == "hold" and order.exists():
        time.sleep(0.05)
    if kind == "nan":
        return {name: value * np.float32("nan") for name, value in reply.items()}
    return reply


Site._noised_reply = _noised_reply
