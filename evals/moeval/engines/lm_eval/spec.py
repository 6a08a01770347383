"""An lm-eval model as users name it. lm-eval is imported only when it is opened."""

from contextlib import AbstractContextManager
from typing import Any

from moeval.engines.checkpoint import Checkpoint
from moeval.engines.protocol import Engine, Session
from moeval.formats.precision import Precision
from moeval.util.errors import BadInput

_SECRETS = frozenset({"api_key", "auth_token", "header", "hf_token", "token"})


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
        from moeval.engines.lm_eval.session import open_lm_eval

        ours = ("model_class", "batch_invariant", *Precision.model_fields)
        arguments = {key: value for key, value in self.settings.items() if key not in ours}
        if "dtype" in self.settings:
            arguments["dtype"] = self.precision(checkpoint).dtype
        return open_lm_eval(checkpoint, str(self.settings.get("model_class", "hf")), arguments, self.settings)
