"""The base class of every group of settings, and the types that settings share."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

# A decimal comma, unless it could be a thousands mark as in 1,000.
_DECIMAL_COMMA = re.compile(r"0,\d+|\d+,(\d{1,2}|\d{4,})")

# The default of a setting that the resolver chooses from other settings. Such a field is annotated with it.
AUTO = "auto"

MOST_WEIGHT = 1e4


def as_typed(value: object) -> object:
    """Read a number as people type it."""
    if isinstance(value, bool):  # YAML reads yes, no, on and off as flags, which would pass for 1 and 0
        raise ValueError("must be a number")
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value):
        return value.replace(",", ".")
    return value


Number = Annotated[float, BeforeValidator(as_typed), Field(allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(as_typed)]
Weight = Annotated[Number, Field(ge=0, le=MOST_WEIGHT)]


class Section(BaseModel):
    """A group of settings that refuses keys it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @classmethod
    def may_be_auto(cls, name: str) -> bool:
        """Say whether a setting's default is ``auto``."""
        return name in cls.model_fields and AUTO in cls.model_fields[name].metadata

    def is_auto(self, name: str) -> bool:
        """Say whether the resolver has still to choose such a setting. Until then it has its usual value."""
        return self.may_be_auto(name) and name not in self.model_fields_set

    @model_validator(mode="before")
    @classmethod
    def _without_auto(cls, data: Any) -> Any:
        """Treat a setting that is written as ``auto`` like one that is left out."""
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if not (cls.may_be_auto(name) and isinstance(value, str) and value.lower() == AUTO)
        }
