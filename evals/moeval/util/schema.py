"""The base for settings and stored records, and their validation errors as one line."""

import json
import typing
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from moeval.util.errors import BadInput, BadSetting, suggestion

M = TypeVar("M", bound=BaseModel)


class Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    if not typing.TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A field also answers to the name that it is stored under, which programs may use."""
            renamed = (field for field, about in type(self).model_fields.items() if about.alias == name)
            return getattr(self, field) if (field := next(renamed, None)) else super().__getattr__(name)


class Versioned(Frozen):
    """A stored format. A subclass lists the numbers that it reads as `format: Literal[1, 2]`."""

    @model_validator(mode="before")
    @classmethod
    def _not_newer(cls, data: Any) -> Any:
        """A later release's file must be refused, not half read."""
        number = data.get("format") if isinstance(data, dict) else None
        if isinstance(number, str) and number.isdecimal():
            data = data | {"format": (number := int(number))}
        newest = max(typing.get_args(cls.model_fields["format"].annotation))
        if isinstance(number, int) and number > newest:
            raise ValueError(f"format {number} is newer than this release reads ({newest}); upgrade moeval")
        return data


def stored_as(name: str) -> Any:
    """Annotates a field whose key in files and in JSON is not its name."""
    return Field(alias=name)


def parse(schema: type[M], data: Any, where: str = "") -> M:
    """Validate `data`, or raise BadInput for its first problem. `where` names the file or object."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise BadSetting((f"{where}: " if where else "") + describe(error, schema), key_of(error)) from None


def parse_json(schema: type[M], text: str | bytes, where: str) -> M:
    try:
        return parse(schema, json.loads(text), where)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where} is truncated or corrupt: {error}") from None


def key_of(error: ValidationError) -> str:
    return ".".join(map(str, error.errors()[0]["loc"]))


def describe(error: ValidationError, schema: type[BaseModel]) -> str:
    problem, key = error.errors()[0], key_of(error)
    if problem["type"] == "extra_forbidden":
        return f"unknown setting {key!r}{suggestion(key, _dotted_keys(schema))}"
    if problem["type"] == "missing":
        return f"{key!r} is missing"
    if problem["type"] == "value_error":
        return (f"{key}: " if key else "") + problem["msg"].removeprefix("Value error, ")
    return f"{key or 'the value'} is {problem['input']!r:.60}: {problem['msg'][0].lower()}{problem['msg'][1:]}"


def _dotted_keys(schema: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(name)
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{key}" for key in _dotted_keys(kind)]
    return keys
