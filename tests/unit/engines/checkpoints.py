"""Copies of the canary whose files describe another precision."""

import json
import shutil

from moeval import canary
from moeval.engines.checkpoint import Model

MODELOPT_FP8 = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def described(folder, modelopt=None, *, weights=True, **config):
    shutil.copytree(canary.CHECKPOINT, folder, ignore=None if weights else shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    if modelopt is not None:
        (folder / "hf_quant_config.json").write_text(json.dumps(modelopt))
    return Model(name=canary.NAME, path=folder)
