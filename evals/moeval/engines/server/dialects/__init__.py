"""The ways in which servers take a request. The first that suits a server, and that it answers, is used."""

from moeval.engines.server.dialects.openai import OpenAI
from moeval.engines.server.dialects.protocol import Dialect
from moeval.engines.server.dialects.sglang import SGLang

DIALECTS: tuple[type[Dialect], ...] = (SGLang, OpenAI)
