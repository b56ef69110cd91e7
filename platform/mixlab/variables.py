"""The environment variables that configure mixlab, parsed and checked by one pydantic model."""

import os
from typing import Literal, get_args

from pydantic import BaseModel, Field, NonNegativeFloat, ValidationError, field_validator
from pydantic_core import PydanticUseDefault

from mixlab.errors import InputError


class Variables(BaseModel, alias_generator=lambda n: f"MIXLAB_{n.upper()}", allow_inf_nan=False):
    """Each field is the variable `MIXLAB_<FIELD>`. docs/environment.md says what they mean."""

    home: str = "~/.mixlab"
    database_url: str = ""
    artifacts: str = ""
    cache_gb: NonNegativeFloat = 50
    patience_seconds: NonNegativeFloat = 300
    tasks: str = ""
    data_roots: str = ""
    code_roots: str = ""
    run_code: bool = False
    max_queue: NonNegativeFloat = 100
    api_url: str = ""
    api_token: str = ""
    ui_password: str = ""
    public_url: str = ""
    mlflow_ui_url: str = ""
    mlflow_models: Literal["copy", "link", "off"] = "copy"
    wandb_project: str = ""
    mlflow_timeout: NonNegativeFloat = Field(default=30, alias="MLFLOW_HTTP_REQUEST_TIMEOUT")

    @field_validator("*", mode="before")
    @classmethod
    def _default_if_blank(cls, value: str) -> str:
        if not value.strip():
            raise PydanticUseDefault
        return value.strip()


def variables() -> Variables:
    """Return the variables as they are set now."""
    try:
        return Variables.model_validate(os.environ)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        field = next(f for f in Variables.model_fields.values() if f.alias == name)
        wanted = "1 or 0" if field.default is False else f"a number, such as {field.default}"
        if choices := get_args(field.annotation):
            wanted = f"one of {', '.join(choices)}"
        raise InputError(f"{name} is '{os.environ[name].strip()}'. Set it to {wanted}.") from None
