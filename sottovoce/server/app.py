"""The ServerApp: it runs a study's rounds on whatever grid it is given."""

from collections.abc import Callable

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from sottovoce.progress import Progress
from sottovoce.server.checkpoints import NOT_KEPT, CheckpointFile
from sottovoce.server.participation import Participation, SingleAttempt
from sottovoce.server.run import StudyRun, Trained
from sottovoce.server.transport import Transport
from sottovoce.study.schema import Study


def server_app(
    study: Study,
    deliver: Callable[[Trained], None],
    progress: Progress,
    *,
    checkpoints: CheckpointFile = NOT_KEPT,
    participation_of: Callable[[Grid], Participation] | None = None,
    finish: bool = False,
) -> ServerApp:
    """Return the app that runs this study, from its checkpoint if it has one, and delivers its models.

    Without ``participation_of`` each site is asked once a round, and one usable reply is enough.
    With ``finish`` it trains no further than its checkpoint.
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        sites = participation_of(grid) if participation_of else SingleAttempt(Transport(grid), progress)
        deliver(StudyRun(study, sites, checkpoints, progress, finish=finish).train())

    return app
