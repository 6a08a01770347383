"""The built-in engines as users name them. torch is imported only when one is opened."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, PositiveInt

from moestack.config import StackConfig
from moeval.engines import autodeploy
from moeval.engines.protocol import Engine, Session
from moeval.engines.server.config import ServerConfig
from moeval.errors import BadInput
from moeval.models import Checkpoint
from moeval.precision import FP8_BLOCK_SCALES, Algorithm, Dtype, Precision
from moeval.schema import Frozen, parse
from moeval.settings import merge

_SECRETS = frozenset({"api_key", "auth_token", "header", "hf_token", "token"})


class TransformersConfig(Frozen):
    dtype: Dtype = "auto"
    quant_algo: Algorithm = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    experts_implementation: Literal["grouped_mm", "batched_mm", "eager"] = "grouped_mm"
    attn_implementation: Literal["auto", "sdpa", "eager"] = "auto"
    max_batch_size: PositiveInt = 32


class _Local(Engine):
    """An engine that loads the checkpoint itself, so that its precision is known."""

    schema: ClassVar[type[BaseModel]]

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        if isinstance(device := self.settings.get("device"), str):
            self.settings["device"] = device.lower()
        asked = {key: self.settings[key] for key in ("dtype", "quant_algo") if key in self.settings}
        self._precision = parse(Precision, asked, self.name)
        if self._precision.quant_algo not in (None, FP8_BLOCK_SCALES):
            raise BadInput(f"{self.name}: unknown quant_algo {asked['quant_algo']!r}; there is {FP8_BLOCK_SCALES}")
        self._config(self._precision)

    def precision(self, checkpoint: Checkpoint) -> Precision:
        dtype = checkpoint.dtype if self._precision.dtype == "auto" else self._precision.dtype
        resolved = {"dtype": dtype, "quant_algo": checkpoint.quant_algo or self._precision.quant_algo}
        return parse(Precision, resolved, f"the config.json of model {checkpoint.model.name!r}")

    def config(self, checkpoint: Checkpoint) -> Any:
        return self._config(self.precision(checkpoint))

    def _config(self, precision: Precision) -> Any:
        resolved = {"dtype": precision.dtype, "quant_algo": precision.quant_algo}
        return parse(self.schema, self.settings | resolved, self.name)


class Transformers(_Local):
    """transformers' own model, with none of the stack's code: the engine that references are recorded by."""

    name = "transformers"
    schema = TransformersConfig

    def open(
        self, checkpoint: Checkpoint, *, strict: bool = True, fault: str | None = None
    ) -> AbstractContextManager[Any]:
        from moeval.engines.trusted.session import open_trusted

        return open_trusted(checkpoint, self.config(checkpoint), self.settings)

    @classmethod
    def matching(cls, precision: Precision, checkpoint: Checkpoint) -> Self | None:
        """The one that records the row for `precision`, or None if transformers cannot run it."""
        try:
            engine = cls(dtype=precision.dtype, quant_algo=precision.quant_algo)
            return engine if engine.precision(checkpoint) == precision else None
        except BadInput:
            return None


class Stack(_Local):
    """The fused MoE stack. Its settings are those of `moestack.config.StackConfig`."""

    name = "stack"
    schema = StackConfig

    def __init__(self, **settings: Any) -> None:
        super().__init__(**autodeploy.translate(settings))

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        return super().with_defaults(autodeploy.translate(defaults))

    def open(
        self, checkpoint: Checkpoint, *, strict: bool = True, fault: str | None = None
    ) -> AbstractContextManager[Session]:
        from moeval.engines.stack import open_stack

        return open_stack(checkpoint, self.config(checkpoint), self.settings, strict=strict, fault=fault)


class Server(Engine):
    """A server with OpenAI's /v1/completions: running at `url`, or started by `command`."""

    name = "server"

    def __init__(self, **settings: Any) -> None:
        self._config = parse(ServerConfig, merge(settings), self.name)
        self.settings = self._config.model_dump(mode="json", exclude_unset=True)

    def open(
        self, checkpoint: Checkpoint, *, strict: bool = True, fault: str | None = None
    ) -> AbstractContextManager[Session]:
        if not (self._config.url or self._config.command):
            raise BadInput("a server needs `url` (--url), or the `command` that starts it")
        from moeval.engines.server.session import open_server

        return open_server(checkpoint, self._config, self.settings)


class LmEval(Engine):
    """A model class from lm-eval's registry. All settings but the declared algorithms are its arguments."""

    name = "lm-eval"

    def __init__(self, model_class: str | None = None, **settings: Any) -> None:
        super().__init__(**({"model_class": model_class} if model_class else {}), **settings)
        if secret := sorted(_SECRETS.intersection(self.settings)):
            raise BadInput(f"lm-eval: runs record their settings, so give {secret[0]!r} through the environment")

    def open(
        self, checkpoint: Checkpoint, *, strict: bool = True, fault: str | None = None
    ) -> AbstractContextManager[Session]:
        from moeval.engines.lm_eval_session import open_lm_eval

        arguments = {k: v for k, v in self.settings.items() if k not in ("model_class", *Precision.model_fields)}
        if "dtype" in self.settings:
            arguments["dtype"] = self.precision(checkpoint).dtype
        return open_lm_eval(checkpoint, str(self.settings.get("model_class", "hf")), arguments, self.settings)
