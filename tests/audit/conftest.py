from contextlib import ExitStack
from unittest import mock

import pytest

from sottovoce.audit.rig import open_rig
from tests.support.studies import compact_study


@pytest.fixture(scope="session")
def rig():
    """The audit's rig, whose most prolific participant has 30 clips and not 1,000."""
    with ExitStack() as stack:
        with mock.patch("sottovoce.audit.rig._CLIPS", 30):
            opened = stack.enter_context(open_rig(compact_study()))
        yield opened
