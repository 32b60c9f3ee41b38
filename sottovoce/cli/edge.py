"""``sottovoce edge``: a device's commands."""

import json
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sottovoce.cli.options import TakesInvitation
from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import EPISODE_MINUTES, MAX_EPISODE_MINUTES, MIN_EPISODE_MINUTES

State = Annotated[Path, typer.Option("--state", envvar="SOTTOVOCE_DEVICE", help="The device's folder.")]
DEFAULT_STATE = Path("device")


if TYPE_CHECKING:
    from sottovoce.audio.frontend import Floats
    from sottovoce.edge.microphone import Microphone
    from sottovoce.edge.pipeline import Tick
    from sottovoce.edge.sources import TickSource

edge_app = typer.Typer(help="Run the monitoring loop on a device.", no_args_is_help=True)

Model = Annotated[
    Path | None, typer.Option("--model", help="A model.sottovoce file, in place of the hub's releases.")
]
MicrophoneName = Annotated[
    str | None,
    typer.Option(
        "--microphone", envvar="SOTTOVOCE_MICROPHONE", help="Part of an input's name, or its number."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_GUIDED_TICKS = 4


@edge_app.callback()
def _one_thread() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # on such small products, more threads only spin


def _log(text: str) -> None:
    with suppress(OSError):  # the log may be on the card that is full
        print(text, file=sys.stderr, flush=True)


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("must be a number")
    return value


@edge_app.command()
def onboard(
    audio: Annotated[
        list[Path] | None, typer.Argument(help="Three or more calm recordings. Without any, it records them.")
    ] = None,
    model: Model = None,
    state: State = DEFAULT_STATE,
    microphone: MicrophoneName = None,
    accept_agitated: Annotated[
        bool, typer.Option("--accept-agitated", help="For a wearer whose calm voice scores high.")
    ] = False,
) -> None:
    """Build the wearer's profile and baseline from three calm recordings. The audio is not kept."""
    from sottovoce.edge.flags import FlagRules
    from sottovoce.edge.folder import Folder
    from sottovoce.edge.hub_client.card_key import unlock_for_onboarding
    from sottovoce.edge.model_selector import available_models
    from sottovoce.edge.onboarding import from_files, guided, save_onboarding
    from sottovoce.edge.status import load_status
    from sottovoce.edge.wearer import WearerProfile

    def record(prompt: str) -> Iterator["Floats"]:
        typer.prompt(f"{prompt} Press Enter to start", default="", show_default=False, err=True)
        _log("Listening for 20 seconds.")
        return _microphone(microphone).recording(_GUIDED_TICKS)

    folder = Folder(state)
    models = available_models(folder, model, _log)
    unlock_for_onboarding(folder)
    for warning in models[0].warnings():
        _log(f"Warning: {warning}")
    if audio:
        takes = from_files(audio, models, _log, any_score=accept_agitated)
    else:
        with folder.microphone_lent():
            takes = guided(record, models, _log, any_score=accept_agitated)
    save_onboarding(folder, takes)
    wearer = WearerProfile.of(models[0].scorer, [take.embeddings[models[0].encoder_digest] for take in takes])
    threshold = FlagRules(margin=load_status(folder, _log).margin).threshold(wearer.baseline)
    typer.echo(
        f"Onboarded from {len(takes)} recordings, with {sum(take.speech_seconds for take in takes):.0f} s of "
        f"speech. The baseline is {wearer.baseline:.2f}, and the threshold {threshold:.2f}."
    )


@edge_app.command()
def run(
    model: Model = None,
    state: State = DEFAULT_STATE,
    input: Annotated[
        str | None,
        typer.Option(help="A recording to replay, or - for raw PCM. Default: the microphone."),
    ] = None,
    rate: Annotated[
        int | None, typer.Option(min=8000, max=384_000, help="The PCM's. Default: 16000.")
    ] = None,
    channels: Annotated[int | None, typer.Option(min=1, max=32, help="The PCM's. Default: 1.")] = None,
    format: Annotated[
        Literal["U8", "S16_LE", "S24_3LE", "S24_LE", "S32_LE", "FLOAT_LE"] | None,
        typer.Option(case_sensitive=False, help="The PCM's, as arecord names it. Default: S16_LE."),
    ] = None,
    microphone: MicrophoneName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each tick.")] = False,
    threshold: Annotated[
        float | None,
        typer.Option(min=0, max=4, callback=_finite, help="A fixed threshold, such as the paper's 2.5."),
    ] = None,
    rule: Annotated[
        Literal["cusum", "median"] | None,
        typer.Option(help="median is the paper's rule. Default: cusum, but median with --threshold."),
    ] = None,
    shortest_episode: Annotated[
        int | None,
        typer.Option(
            min=MIN_EPISODE_MINUTES,
            max=MAX_EPISODE_MINUTES,
            help=f"In minutes, for cusum. Default: what staff set at the hub, or {EPISODE_MINUTES}.",
        ),
    ] = None,
    wearer_check: Annotated[
        bool,
        typer.Option("--wearer-check", help="Leave out other voices, even with a model from version 0.1."),
    ] = False,
    no_wearer_check: Annotated[
        bool, typer.Option("--no-wearer-check", help="Score every voice as the wearer's.")
    ] = False,
    keep_days: Annotated[int, typer.Option(min=1, max=3650, help="Days of history to keep.")] = 90,
) -> None:
    """Monitor every five seconds, and raise a review flag when agitation lasts."""
    from sottovoce.edge.folder import Folder
    from sottovoce.edge.loop import serve
    from sottovoce.edge.model_selector import load_model

    if wearer_check and no_wearer_check:
        raise typer.BadParameter("cannot go with --wearer-check.", param_hint="--no-wearer-check")
    rule = rule or ("cusum" if threshold is None else "median")
    if shortest_episode and rule == "median":
        raise typer.BadParameter("needs --rule cusum.", param_hint="--shortest-episode")
    given = {"rule": rule, "fixed_threshold": threshold, "episode_minutes": shortest_episode}
    pcm = {name: one for name, one in {"rate": rate, "channels": channels, "format": format}.items() if one}
    if pcm and input != "-":
        raise typer.BadParameter(
            "goes with --input -. A file or a microphone says its own.", param_hint=f"--{min(pcm)}"
        )
    named, raised = load_model(model) if model else None, False
    for warning in named.warnings() if named else ():
        _log(f"Warning: {warning}")

    def show(tick: "Tick") -> None:
        nonlocal raised
        if as_json:
            print(
                json.dumps({key: value for key, value in asdict(tick).items() if key != "tasks"}), flush=True
            )
        elif tick.flag != raised and input is not None:  # a service's log outlives `forget`, so it gets none
            minutes, seconds = divmod(round(tick.time), 60)
            print(f"{minutes}:{seconds:02} Review flag {'raised' if tick.flag else 'cleared'}.", flush=True)
        raised = tick.flag

    serve(
        Folder(state),
        _source(input, microphone, pcm),
        named,
        overrides={name: value for name, value in given.items() if value is not None},
        wearer_check=False if no_wearer_check else wearer_check or None,
        keep_days=keep_days,
        show=show,
        log=_log,
    )


def _source(name: str | None, microphone: str | None, pcm: dict[str, Any]) -> "TickSource":
    from sottovoce.edge.memory import lock_memory
    from sottovoce.edge.pcm import Pcm
    from sottovoce.edge.sources import FileSource, PipeSource

    if name is None:
        return _microphone(microphone)
    if name != "-":
        return FileSource(Path(name), lambda text: _log(f"Warning: {text}"))
    if risk := lock_memory():
        _log(f"Warning: {risk}")
    return PipeSource(sys.stdin.fileno(), Pcm(**pcm))


def _microphone(name: str | None) -> "Microphone":
    from sottovoce.edge.memory import lock_memory
    from sottovoce.edge.microphone import Microphone

    if risk := lock_memory():
        raise SottovoceError(f"the microphone stays closed: {risk}")
    return Microphone(name)


@edge_app.command()
def status(state: State = DEFAULT_STATE, as_json: AsJson = False) -> None:
    """Say whether the loop is running, what is wrong, and whether a flag is up."""
    from sottovoce.edge.folder import Folder
    from sottovoce.edge.status import in_words, overview

    seen = overview(Folder(state))
    typer.echo(json.dumps(seen) if as_json else in_words(seen))


@edge_app.command()
def pause(
    state: State = DEFAULT_STATE,
    minutes: Annotated[
        int | None, typer.Option(min=1, max=525_600, help="How long. Default: until `resume`.")
    ] = None,
) -> None:
    """Close the microphone. A pause outlasts a restart."""
    from sottovoce.edge.clock import trusted
    from sottovoce.edge.folder import Folder

    (folder := Folder(state)).require()
    clock_is_set = trusted(time.time())  # or setting it would end the pause early
    if folder.pause(time.time() + 60 * minutes if minutes and clock_is_set else None):
        typer.echo(f"Paused for {minutes} min.")
        return
    why = f", since the {'card is full' if clock_is_set else 'clock is not set'}" if minutes else ""
    typer.echo(f"Paused until `sottovoce edge resume`{why}.")


@edge_app.command()
def resume(state: State = DEFAULT_STATE) -> None:
    """End a pause."""
    from sottovoce.edge.folder import Folder

    (folder := Folder(state)).require()
    folder.resume()
    typer.echo("Resumed." if folder.in_use() else "There is no pause now, but the loop is not running.")


@edge_app.command()
def report(
    state: State = DEFAULT_STATE,
    days: Annotated[int, typer.Option(min=1, help="How many days to show.")] = 14,
    out: Annotated[
        Path | None,
        typer.Option(help="Default: timeline.html in the folder, or a file in memory if that is encrypted."),
    ] = None,
) -> None:
    """Write the timeline as one page that needs no network."""
    from sottovoce.edge.folder import Folder
    from sottovoce.edge.hub_client.card_key import unlock
    from sottovoce.edge.timeline import timeline_html
    from sottovoce.storage.files import write_atomically

    (folder := Folder(state)).require()
    unlock(folder)
    page = out or folder.report
    if page.is_dir() or not page.parent.is_dir():
        raise SottovoceError(f"{page}: cannot be written. Give --out a file name in a folder that exists.")
    write_atomically(page, timeline_html(folder, days, _log), private=True)
    typer.echo(page)


@edge_app.command()
def bench(
    model: Model = None,
    state: State = DEFAULT_STATE,
    input: Annotated[
        Path | None, typer.Option(help="A recording to hear. Default: synthetic speech and a quiet room.")
    ] = None,
    ticks: Annotated[int, typer.Option(min=1, help="How many ticks of each kind.")] = 24,
    as_json: AsJson = False,
) -> None:
    """Measure a tick's time, the duty cycle and the memory on this machine. Nothing is stored."""
    import numpy as np

    from sottovoce.audio.decode import decode
    from sottovoce.corpora.synthetic.voices import State as Mood
    from sottovoce.corpora.synthetic.voices import random_voice, room_noise, speak
    from sottovoce.edge.bench import in_words, measured
    from sottovoce.edge.folder import Folder
    from sottovoce.edge.inference import TICK_SAMPLES, TICK_SECONDS
    from sottovoce.edge.model_selector import available_models

    bundle, rng = available_models(Folder(state), model, _log)[0], np.random.default_rng(0)
    inputs = {
        "synthetic speech": (speak(random_voice(rng), Mood(), TICK_SECONDS, rng) for _ in range(ticks)),
        "quiet room": (room_noise(TICK_SAMPLES, rng) for _ in range(ticks)),
    }
    figures = measured(bundle, {str(input): decode(input, any_length=True)} if input else inputs, ticks)
    typer.echo(json.dumps(figures) if as_json else in_words(figures))


@edge_app.command()
def forget(
    state: State = DEFAULT_STATE,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Erase the wearer's profile, history and flags, and the device's enrolment."""
    from sottovoce.edge.folder import Folder
    from sottovoce.edge.hub_client import joining

    (folder := Folder(state)).require()
    if not yes:
        typer.confirm(f"Erase the wearer and the enrolment in {state}, for good?", abort=True, err=True)
    if warning := joining.forget(folder):
        _log(f"Warning: {warning}")
    typer.echo(f"Erased the wearer and the enrolment in {state}.")


@edge_app.command(cls=TakesInvitation)
def enroll(
    invitation: Annotated[
        list[str], typer.Argument(help="What `sottovoce hub invite` printed, or a file that holds it.")
    ],
    state: State = DEFAULT_STATE,
    consent: Annotated[
        bool, typer.Option("--consent", help="The wearer has agreed that review flags go to the clinic.")
    ] = False,
    trends: Annotated[
        bool, typer.Option("--consent-trends", help="They have agreed that hourly and daily scores go there.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Enrol again, keeping the wearer's profile and history.")
    ] = False,
) -> None:
    """Join a hub, encrypt the wearer's files, and fetch the current model."""
    from sottovoce.edge.hub_client import sync
    from sottovoce.edge.hub_client.joining import change_consent, join
    from sottovoce.edge.hub_client.model_store import ModelStore
    from sottovoce.net.pki.invitations import read_invitation

    enrolment = join(state, read_invitation(" ".join(invitation), "device"), consent=consent, replace=replace)
    for warning in change_consent(state, trends=True) if trends else ():
        _log(f"Warning: {warning}")
    typer.echo(f"Enrolled as {enrolment.label} at {enrolment.host}. {_shared(state)}")
    failure = sync.run(state)
    if failure:
        typer.echo(f"Warning: {failure[1]} The loop will try again.", err=True)
    if releases := ModelStore(state).usable():
        typer.echo(f"Release {releases[0].number} is ready. Next: sottovoce edge onboard")
    elif not failure:
        typer.echo("The hub has no model for this device yet. The running loop will receive the first.")


@edge_app.command()
def consent(
    state: State = DEFAULT_STATE,
    flags: Annotated[
        bool | None, typer.Option("--flags/--no-flags", help="Whether review flags go to the clinic.")
    ] = None,
    trends: Annotated[
        bool | None, typer.Option("--trends/--no-trends", help="Whether hourly and daily scores go there.")
    ] = None,
) -> None:
    """Give or withdraw the wearer's two consents, or with no option say what is shared."""
    from sottovoce.edge.folder import Folder
    from sottovoce.edge.hub_client.joining import change_consent

    Folder(state).require()
    if (flags, trends) != (None, None):
        for warning in change_consent(state, flags=flags, trends=trends):
            _log(f"Warning: {warning}")
    typer.echo(_shared(state))
    if flags is False:
        typer.echo("The hub keeps the flags that it already has. `sottovoce edge forget` erases them.")
    if trends is False:
        typer.echo("The hub deletes the trends that it has, as soon as it is told.")


def _shared(state: Path) -> str:
    from sottovoce.edge.hub_client.enrolment import describe

    if (hub := describe(state)) is None:
        return "This device is not enrolled with a hub, so it shares nothing."
    if hub["consent_error"]:
        _log(f"Warning: {hub['consent_error']}")
    flags, trends = "review flags", "hourly and daily scores"
    return {
        (False, False): "The hub gets health alone, since there is no consent to more.",
        (True, False): f"The hub gets health and {flags}.",
        (False, True): f"The hub gets health and {trends}, but no flags.",
        (True, True): f"The hub gets health, {flags}, and {trends}.",
    }[hub["consent"], hub["trends_consent"]]
