"""Reads log-probabilities, and the experts' routes, at chosen positions of a batch that streams through the model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from moeval.engines.transformers.changes import Change, applied, around
from moeval.formats.requests import Tokens
from moeval.formats.top_k import COMPARED

Tensor = torch.Tensor


class Text(NamedTuple):
    tokens: Tokens
    read: Sequence[int]  # the places of the tokens whose prediction is read


class Reading(NamedTuple):
    """[positions, 1 + COMPARED]: the text's own token, then the likeliest."""

    tokens: np.ndarray
    logprobs: np.ndarray
    with_float32_logits: np.ndarray | None = None


def places(texts: Sequence[Text]) -> list[int]:
    """The rows of the flattened batch that predict the tokens to be read."""
    width = max(len(text.tokens) for text in texts) - 1
    return [index * width + place - 1 for index, text in enumerate(texts) for place in text.read]


def read(streamed: Any, texts: Sequence[Text], which: Callable[[], np.ndarray] | None) -> Reading:
    """Call it from one of a streamed model's works. `which` gives the tokens, unless they are this run's likeliest."""
    model, width, rows = streamed.model, max(len(text.tokens) for text in texts) - 1, places(texts)
    # Padding goes on the right, where causal attention cannot see it.
    padded = [(text.tokens + text.tokens[-1:] * width)[:width] for text in texts]
    inputs, head, decoder = torch.tensor(padded, device=streamed.device), model.get_output_embeddings(), []

    def logprobs(*changes: Change) -> Tensor:
        with applied(changes):
            return model(input_ids=inputs, use_cache=False).logits[0].float().log_softmax(-1)

    def kept(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        decoder.append(forward(*arguments, **keywords))
        return decoder[0]

    def in_float32(hidden: Tensor) -> Tensor:
        bias = None if head.bias is None else head.bias.float()
        return torch.nn.functional.linear(hidden.flatten(0, 1)[None, rows].float(), head.weight.float(), bias)

    usual = logprobs(
        around(model.get_decoder(), kept),
        around(head, lambda forward, hidden: forward(hidden.flatten(0, 1)[None, rows])),
    )
    own = [text.tokens[place] for text in texts for place in text.read]
    tokens = which() if which else np.column_stack([own, usual.topk(COMPARED).indices.cpu().numpy()])
    wanted = torch.as_tensor(tokens, dtype=torch.int64, device=streamed.device)
    reading = Reading(tokens, usual.gather(1, wanted).cpu().numpy())
    if streamed.config.dtype == "float32":
        return reading
    # Once more from the last layer's output, since the model may scale or cap what its head gives.
    again = Change(model.get_decoder(), "forward", lambda *_, **__: decoder[0])
    finer = logprobs(again, Change(head, "forward", in_float32))
    return reading._replace(with_float32_logits=finer.gather(1, wanted).cpu().numpy())


class Routes:
    """What the reference routed in one batch, by MoE layer, each [rows, top-k]."""

    def __init__(self, experts: Sequence[Any]) -> None:
        self._experts = experts
        self.ids: dict[int, Tensor] = {}
        self.weights: dict[int, Tensor] = {}
        self.norms: dict[int, Tensor] = {}  # of what each chosen expert adds

    def recorded(self) -> list[Change]:
        return [around(experts, partial(self._record, layer)) for layer, experts in enumerate(self._experts)]

    def followed(self) -> list[Change]:
        """For a run that comes after the reference's in each layer, and must not tip its near-tied routers."""
        return [around(experts, partial(self._follow, layer)) for layer, experts in enumerate(self._experts)]

    def _record(
        self, layer: int, forward: Callable[..., Tensor], hidden: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        self.ids[layer], self.weights[layer] = ids, weights
        each = forward(hidden.repeat_interleave(ids.shape[1], 0), ids.reshape(-1, 1), weights.reshape(-1, 1))
        each = each.view(*ids.shape, -1)
        self.norms[layer] = each.norm(dim=-1)
        return each.sum(1)

    def _follow(
        self, layer: int, forward: Callable[..., Tensor], hidden: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        same = (ids.sort().values == self.ids[layer].sort().values).all(1, keepdim=True)
        return forward(hidden, ids.where(same, self.ids[layer]), weights.where(same, self.weights[layer]))
