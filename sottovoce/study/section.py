"""What every group of settings is made of."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def as_typed(value: object) -> object:
    """Read a number as people type it."""
    if isinstance(value, bool):  # YAML reads yes, no, on and off as flags, which would pass for 1 and 0
        raise ValueError("must be a number")
    # A decimal comma, unless it could be a thousands mark as in 1,000.
    if isinstance(value, str) and re.fullmatch(r"0,\d+|\d+,(\d{1,2}|\d{4,})", value):
        return value.replace(",", ".")
    return value


Number = Annotated[float, BeforeValidator(as_typed), Field(allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(as_typed)]
Weight = Annotated[Number, Field(ge=0, le=1e4)]


class Section(BaseModel):
    """A group of settings that refuses keys it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)
