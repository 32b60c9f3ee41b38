"""The models from outside Sottovoce that a study uses. Nothing here fetches or opens one."""

from typing import Literal

from sottovoce.study.errors import validated
from sottovoce.study.objectives import DEFAULT_TEXT_MODEL, MineSettings, UssdSettings
from sottovoce.study.schema import Study

Kind = Literal["speech", "text", "speaker"]


def outside_models(study: Study) -> dict[str, Kind]:
    """Return each model that the study would download, or read from a folder, with its kind."""
    mine = validated(MineSettings, study.methods.get("mine"), ("methods", "mine"))
    ussd = validated(UssdSettings, study.methods.get("ussd"), ("methods", "ussd"))
    bank_is_shipped = mine.source == "attributes" and mine.text_model == DEFAULT_TEXT_MODEL
    models: dict[str, Kind] = {}
    if study.model.pretrained:
        models[study.model.pretrained] = "speech"
    if study.front_end.input == "wav2vec2":
        models[study.front_end.wav2vec2_model] = "speech"
    if "mine" in study.objective_names and not bank_is_shipped:
        models[mine.text_model] = "text"
    if "ussd" in study.objective_names and ussd.speaker_model != "shipped":
        models[ussd.speaker_model] = "speaker"
    if study.voting.text_model:
        models[study.voting.text_model] = "text"
    return models
