"""What every model of the contract shares: camelCase names outside, snake_case inside."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

PhaseName = Literal["prepare", "sft", "dpo", "reward", "ppo", "evaluate", "export"]


class Record(BaseModel):
    """Written by the product. Unknown fields are skipped, so that a newer writer does not break an older reader."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        use_attribute_docstrings=True,
    )


class Settings(BaseModel):
    """Written by users. Nothing is coerced and nothing unknown is let through."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        frozen=True,
        strict=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, given: Any) -> Any:
        # The API server drops null values, and a file must mean the same on a laptop.
        if not isinstance(given, dict):
            return given
        known = {field.alias for field in cls.model_fields.values()}
        return {name: value for name, value in given.items() if value is not None or name not in known}
