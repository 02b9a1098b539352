"""The base classes of every pydantic model here. Fields are camelCase in YAML and JSON, and snake_case in Python."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

PhaseName = Literal["prepare", "sft", "dpo", "reward", "ppo", "evaluate", "export"]


class Record(BaseModel):
    """Data that the product writes. Unknown fields are skipped, so that an older reader can open a newer file."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        use_attribute_docstrings=True,
    )


class Settings(BaseModel):
    """Settings that users write. No value is converted to another type, and an unknown field is an error."""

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
        # The API server drops null values, and a manifest must mean the same under `rlhf run`.
        if not isinstance(given, dict):
            return given
        known = {field.alias for field in cls.model_fields.values()}
        return {name: value for name, value in given.items() if value is not None or name not in known}
