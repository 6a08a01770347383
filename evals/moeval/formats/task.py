"""What a user asks for: a task, its items and its prompt settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from moeval.util.errors import BadSetting
from moeval.util.schema import Frozen, describe, key_of

Style = Literal["lm-eval", "trtllm"]
ItemId = Annotated[str, StringConstraints(pattern=r"^[^/\s]+/(0|[1-9]\d*)$")]
SAMPLING_SETTINGS = ("temperature", "top_p", "top_k", "repeats")
_BUILT_IN = ("mmlu", "gsm8k", "canary_math", "canary_choice", "canary_lookup")


def spelt_as_built_in(name: str) -> str:
    """The name of a task or item. Only built-in ones ignore case: some of lm-eval's have capitals."""
    return name.lower() if str(name).lower().startswith(_BUILT_IN) else name


class TaskProtocol(Frozen):
    """Everything that shapes an item's prompt and score. It is part of a reference's key."""

    style: Style = "lm-eval"
    num_fewshot: int
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = False
    system_prompt: str | None = None
    add_bos_token: bool | None = None
    max_gen_toks: int | None = None
    max_prompt_tokens: int | None = None
    think_end_token: str | None = None
    metric: str | None = None
    temperature: float | None = None  # None is greedy
    top_p: float | None = None
    top_k: int | None = None
    repeats: int = 1


class Task(Frozen):
    """Any lm-eval task or group whose metric is a mean over items."""

    name: Annotated[str, StringConstraints(pattern=r"^\w[\w.+=-]*$")]
    metric: str | None = None
    samples: PositiveInt | None = None
    items: Annotated[tuple[ItemId, ...], Field(min_length=1)] | None = None
    protocol: Style = "lm-eval"
    num_fewshot: NonNegativeInt | None = None
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool | None = None
    system_prompt: str | None = None
    add_bos_token: bool | None = None
    max_gen_toks: PositiveInt | None = None
    max_prompt_tokens: PositiveInt | None = None
    think_end_token: Annotated[str, StringConstraints(min_length=1)] | None = None
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: NonNegativeInt | None = None
    repeats: Annotated[int, Field(ge=1, le=1024)] = 1
    include_path: Path | None = None

    def __init__(self, name: str, **settings: Any) -> None:
        name = spelt_as_built_in(name)
        try:
            super().__init__(name=name, **settings)  # type: ignore[call-arg]
        except ValidationError as error:
            raise BadSetting(f"task {name!r}: {describe(error, Task)}", key_of(error)) from None

    @field_validator("protocol", mode="before")
    @classmethod
    def _ignores_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("items")
    @classmethod
    def _spelt_as_built_in(cls, items: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return items and tuple(map(spelt_as_built_in, items))

    @field_validator("samples", "num_fewshot", "max_gen_toks", "max_prompt_tokens", *SAMPLING_SETTINGS, mode="before")
    @classmethod
    def _not_a_boolean(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("expected a number, not true or false")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> "Task":
        if self.samples and self.items:
            raise ValueError("give samples or items, not both")
        if self.fewshot_as_multiturn and not self.apply_chat_template:
            raise ValueError("fewshot_as_multiturn needs apply_chat_template")
        return self

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Task":
        """This task, with `defaults` for the settings that it leaves out."""
        return Task(**{**defaults, **self.model_dump(exclude_unset=True)})


class MMLU(Task):
    def __init__(self, **settings: Any) -> None:
        super().__init__("mmlu", **settings)


class GSM8K(Task):
    def __init__(self, **settings: Any) -> None:
        super().__init__("gsm8k", **settings)


# The keys that a configuration file or `--set` gives to every task, not to the engine.
TASK_SETTINGS = frozenset(Task.model_fields) - {"name", "samples", "items"}
