"""A transformers model with no weights, into which one part of a checkpoint at a time is read."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import transformers
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from moeval.engines.checkpoint import Checkpoint
from moeval.engines.transformers.config import TransformersConfig
from moeval.engines.transformers.inventory import ONE_EXPERT, Inventory
from moeval.engines.transformers.loading import experts_modules
from moeval.engines.transformers.tensors import Rows
from moeval.util.errors import BadInput


class Part(NamedTuple):
    layer: int | None = None  # None for what surrounds the layers: the embedding, the last norm and the head
    experts: range | None = None  # one group of the layer's routed experts, where they do not fit together


class Skeleton:
    def __init__(self, checkpoint: Checkpoint, config: TransformersConfig, expert_bytes: int) -> None:
        """`expert_bytes` is how much of a layer's routed experts may be on the device at once."""
        transformers.logging.disable_progress_bar()
        self.inventory = inventory = Inventory(checkpoint, config)
        self.model, self.tensors, self.names = inventory.model, inventory.tensors, inventory.module_names
        self.device, self.dtype = torch.device(config.device), getattr(torch, config.dtype)
        lists = (module for module in self.model.get_decoder().modules() if type(module) is torch.nn.ModuleList)
        self.layers = max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))
        self.groups = {experts: _groups(experts, expert_bytes) for experts in experts_modules(self.layers)}
        self._sources: dict[int | None, dict[str, str]] = defaultdict(dict)  # by layer: stored name to the model's
        in_layers = re.compile(rf"{re.escape(self.names[self.layers])}\.(\d+)\.")
        for name, target in inventory.targets.items():
            self._sources[int(layer[1]) if (layer := in_layers.match(target)) else None][name] = target
        self.loaded: Part | None = None

    def in_fp8(self) -> list[Any]:
        """The modules whose weights the checkpoint holds in FP8."""
        targets = (target for name, target in self.inventory.targets.items() if name in self.tensors.in_fp8)
        return [self.model.get_submodule(name) for name in {target.rpartition(".")[0] for target in targets}]

    def load(self, part: Part) -> None:
        """Frees the part that is loaded first. A layer's other weights stay while its groups of experts pass."""
        if part.experts is None:
            self.release()
        experts = None if part.layer is None else next(iter(experts_modules(self.layers[part.layer])), None)
        inside = f"{self.names[experts]}." if experts is not None and len(self.groups[experts]) > 1 else None
        sources = {
            name: target
            for name, target in self._sources[part.layer].items()
            if bool(inside and target.startswith(inside)) == (part.experts is not None)
        }
        rows: dict[str, Rows] = dict.fromkeys(sources, ...)
        if (group := part.experts) is not None:
            _resize(experts, len(group))
            singles = {name: int(one[1]) for name in sources if (one := ONE_EXPERT.search(name))}
            rows = {name: ... for name, expert in singles.items() if expert in group}
            rows |= {name: slice(group.start, group.stop) for name in sources if name not in singles}
        self._read(rows)
        if part.layer is None:
            for target, source in self.inventory.tied.items():
                owner, _, name = target.rpartition(".")
                setattr(self.model.get_submodule(owner), name, self.model.get_parameter(source))
        self.loaded = part

    def release(self) -> None:
        if self.loaded is None:
            return
        large = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        for owner in large if self.loaded.layer is None else self.layers[self.loaded.layer].modules():
            for name, weight in list(owner.named_parameters(recurse=False)):
                setattr(owner, name, torch.nn.Parameter(weight.to("meta"), requires_grad=False))
            # On a CPU a buffer is a view of the file, and would keep the pages of the whole layer mapped.
            for name, buffer in list(owner.named_buffers(recurse=False)):
                setattr(owner, name, buffer.clone())
        self.loaded = None

    def _read(self, rows: dict[str, Rows]) -> None:
        config = LoadStateDictConfig(
            device_map={"": self.device},
            dtype=self.dtype,
            dtype_plan=self.model._get_dtype_plan(self.dtype),
            weight_mapping=self.inventory.conversions,
        )
        report, _ = convert_and_load_state_dict_in_model(self.model, self.tensors.unread(rows, self.device), config)
        folder = self.tensors.folder
        for name, found, expected in sorted(report.mismatched_keys):
            raise BadInput(f"{folder}: {name} is {tuple(found)}, and config.json says {tuple(expected)}")
        for name, cause in report.conversion_errors.items():
            if "out of memory" in cause:
                raise torch.OutOfMemoryError(f"reading {name}: {cause}")
            raise BadInput(f"{folder}: the tensors that make up {name} are incomplete, or differ in shape")


def _groups(experts: Any, limit: int) -> list[range]:
    count = len(experts.down_proj)
    size = max(1, limit * count // sum(weight.nbytes for weight in experts.parameters()))
    return [range(start, min(count, start + size)) for start in range(0, count, size)]


def _resize(experts: Any, count: int) -> None:
    experts.num_experts = count
    for name, weight in list(experts.named_parameters(recurse=False)):
        empty = torch.empty(count, *weight.shape[1:], dtype=weight.dtype, device="meta")
        setattr(experts, name, torch.nn.Parameter(empty, requires_grad=False))
