"""Parses a reply that came with status 200, which may still be an error."""

from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from moeval.engines.server.transport import RequestRejected, excerpt
from moeval.util.errors import EngineError

_MESSAGE_KEYS = ("error", "message", "detail")
_OBJECT = TypeAdapter(dict[str, Any])


class Wire(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Body(Wire):
    error: Any = None


B = TypeVar("B", bound=Body)


def read_body(schema: type[B], content: bytes) -> B:
    try:
        body = schema.model_validate_json(content)
    except ValidationError as error:
        with suppress(ValidationError):
            fields = _OBJECT.validate_json(content)
            if message := next((fields[key] for key in _MESSAGE_KEYS if fields.get(key)), None):
                raise reported(message) from None
        problem = error.errors(include_input=False)[0]
        place = ".".join(map(str, problem["loc"])) or "its body"
        found = f"{excerpt(place)}: {problem['msg']}; it begins {excerpt(content.decode(errors='replace'))}"
        raise EngineError(f"malformed reply from the server: {found}") from None
    if body.error:
        raise reported(body.error)
    return body


def reported(message: Any) -> RequestRejected:
    return RequestRejected(f"the server answered 200 with an error: {excerpt(str(message))}")
