"""The engines that have a name on the command line."""

from moeval.engines.lm_eval.spec import LmEval
from moeval.engines.protocol import Engine
from moeval.engines.server.spec import Server
from moeval.engines.stack.spec import Stack
from moeval.engines.transformers.spec import Transformers

ENGINES: dict[str, type[Engine]] = {kind.name: kind for kind in (Stack, Transformers, Server, LmEval)}
