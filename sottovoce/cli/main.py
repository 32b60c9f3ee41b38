"""The entry point. Exit status: 0 done, 1 bad input or refusal, 2 wrong usage."""

import io
import sys
from typing import Annotated

import typer
import typer.core

from sottovoce import __version__
from sottovoce.cli import (
    adapt,
    bench,
    compare,
    convert,
    data,
    doctor,
    edge,
    embed,
    evaluate,
    hub,
    pretrain,
    privacy,
    sbom,
    score,
    server,
    simulate,
    site,
)
from sottovoce.cli.options import TakesInvitation
from sottovoce.errors import SottovoceError
from sottovoce.tuning import tune_for_training

_LONGEST_ARGUMENT, _LONGEST_LINE = 4096, 1000  # in characters

typer.core.HAS_RICH = False  # or it would escape the brackets in plain help
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, which can be patient data
    rich_markup_mode=None,
)
for command in (
    *(simulate.simulate, score.score, embed.embed, evaluate.evaluate, compare.compare, adapt.adapt),
    *(data.check, data.synth, data.transcribe, pretrain.pretrain, convert.convert_model),
    *(privacy.plan, privacy.ethics, privacy.audit, bench.bench, sbom.sbom),
):
    app.command()(command)
app.command(cls=TakesInvitation)(doctor.doctor)
app.add_typer(server.server_app, name="server")
app.add_typer(site.site_app, name="site")
app.add_typer(hub.hub_app, name="hub")
app.add_typer(edge.edge_app, name="edge")
app.add_typer(data.cache_app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"sottovoce {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train one speech model across hospitals while every recording stays home.

    A research tool and decision aid, never a diagnosis.
    """


def _shortened(line: str) -> str:
    """Keep the place and the cure of a message that quotes a long value."""
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]} [...] {line[-half:]}"


def main() -> None:
    """Run the command line."""
    if sys.argv[1:2] not in (["edge"], ["hub"], ["score"], ["embed"]):  # these train nothing: keep them small
        tune_for_training()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    if (longest := max(map(len, sys.argv))) > _LONGEST_ARGUMENT:
        sys.exit(f"Error: an argument has {longest:,} characters; the limit is {_LONGEST_ARGUMENT:,}.")
    try:
        app(prog_name="sottovoce")
    except SottovoceError as error:
        sys.exit("Error: " + "\n".join(map(_shortened, str(error).split("\n"))))
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: this command needs {error.name}, which is not installed. The light sottovoce-edge "
            "distribution runs only `edge`, `score` and `embed`; for the rest, install the full one."
        )
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(
            f"Error: {place}{error.strerror or error}. Check the path, its permissions and the free space."
        )
