"""Which weight of a model each tensor of a checkpoint fills. One that is missing, or has no use, is an error."""

import copy
import re
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moeval.engines.checkpoint import Checkpoint
from moeval.engines.transformers.config import TransformersConfig
from moeval.engines.transformers.tensors import Tensors
from moeval.util.errors import BadInput, first_line

ONE_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_OTHER_MODALITIES = re.compile(r"vision|visual|audio|multi_?modal|mm_projector")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


class Inventory:
    def __init__(self, checkpoint: Checkpoint, config: TransformersConfig) -> None:
        self.tensors = Tensors(checkpoint)
        self.model = model = _without_weights(checkpoint, config)
        self.conversions = get_model_conversion_mapping(model)
        self.module_names = {module: name for name, module in model.named_modules()}
        self.targets: dict[str, str] = {}  # by stored name, for the weights that text passes through
        state = model.state_dict()
        for_text = tuple(f"{self.module_names[part]}." for part in (model.get_decoder(), model.get_output_embeddings()))
        renamings = [entry for entry in self.conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in self.conversions if isinstance(entry, WeightConverter)]
        filled, unused, singles = set(), set(), defaultdict(set)
        for name in self.tensors.names:
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
            target = name if target not in state and name in state else target
            if target not in state:
                unused.add(name)
            elif target.startswith(for_text):
                self.targets[name] = target
                outputs = next((c.target_patterns for c in converters if pattern in c.source_patterns), [target])
                filled |= {target.replace(outputs[0], output) for output in outputs}
                if pattern and (one := ONE_EXPERT.search(name)):
                    singles[name[: one.start(1)], name[one.end(1) :], len(state[target])].add(int(one[1]))
        pairs = [pair for a, b in model.all_tied_weights_keys.items() for pair in ((a, b), (b, a))]
        self.tied = {target: source for target, source in pairs if target not in filled and source in filled}
        missing = {name for name in state if name.startswith(for_text)} - filled - set(self.tied)
        # transformers stacks whichever experts it finds, so one that is absent would shift the rest.
        for (start, end, count), found in singles.items():
            missing |= {f"{start}{expert}{end}" for expert in set(range(count)) - found}
            unused |= {f"{start}{expert}{end}" for expert in found - set(range(count))}
        _refuse_unaccounted(checkpoint, model, missing, unused)


def _without_weights(checkpoint: Checkpoint, config: TransformersConfig) -> Any:
    described = copy.deepcopy(checkpoint.config)
    for level in (described, described.get_text_config()):
        vars(level).pop("quantization_config", None)
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                described,
                dtype=getattr(torch, config.dtype),
                experts_implementation=config.experts_implementation,
                attn_implementation=config.attn_implementation,
                trust_remote_code=False,
            )
    except ValueError as error:
        raise BadInput(f"cannot load {checkpoint.folder}: {first_line(error)}") from None
    for weight in model.parameters():
        weight._is_hf_initialized = True
    # What no checkpoint holds, such as RoPE's frequencies, is computed as `from_pretrained` computes it.
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty_like(buffer, device=config.device))
    model.initialize_weights()
    return model.eval()


def _refuse_unaccounted(checkpoint: Checkpoint, model: Any, missing: set[str], unused: set[str]) -> None:
    if missing:
        raise BadInput(f"the checkpoint in {checkpoint.folder} lacks {min(missing)}")
    report = SimpleNamespace(missing_keys=set(), unexpected_keys=unused)
    model._adjust_missing_and_unexpected_keys(report)  # drops what the model's class says that it ignores
    if stray := [name for name in report.unexpected_keys if not _has_a_reason(name, unused, checkpoint.config)]:
        raise BadInput(
            f"the checkpoint in {checkpoint.folder} holds {min(stray)}, which the model in its config.json does not use"
        )


def _has_a_reason(name: str, unused: set[str], config: Any) -> bool:
    text = config.get_text_config()
    if text is not config and _OTHER_MODALITIES.search(name):
        return True
    drafts = max(getattr(text, key, None) or 0 for key in _DRAFT_LAYERS)
    layer = re.search(r"\.layers\.(\d+)\.", name)
    if layer and 0 <= int(layer[1]) - text.num_hidden_layers < drafts:
        # Some configurations declare one by default, and an ordinary layer has no such projection.
        return any(f"{layer[0]}eh_proj." in other for other in unused)
    return bool(drafts and "mtp" in name)
