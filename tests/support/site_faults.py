"""A plug-in for a site's worker, which holds up the round that the file COHORT.fault names.

It does so after the round is charged and before its reply is stored, which is the worst moment.
While the file COHORT.full exists, the site's disk has no free space.
"""

import shutil
import time
from pathlib import Path

from sottovoce.client.schedule import Schedule
from sottovoce.client.site import Site

_honest_reply = Site._noised_reply
_real_usage = shutil.disk_usage


def _noised_reply(self, part, aggregation, request, *rest):
    order = self.folder.path.with_suffix(".fault")
    number = order.read_text() if order.exists() else -1
    reply = _honest_reply(self, part, aggregation, request, *rest)
    if int(number) != request.round + 1:
        return reply
    order.with_suffix(".reached").touch()
    while order.exists():
        time.sleep(0.05)
    return reply


def _disk_usage(path):
    usage = _real_usage(path)
    return usage._replace(free=0) if Path(path).with_suffix(".full").exists() else usage


Site._noised_reply = _noised_reply
shutil.disk_usage = _disk_usage
Schedule.wait = lambda *_: None  # or one slow round would set the pace of all that follow
