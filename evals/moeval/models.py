"""A model's name, where its files are, and what they say. Nothing is read until it is asked for."""

import hashlib
from functools import cached_property
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from moeval import canary
from moeval.errors import BadInput, Unreachable, first_line
from moeval.schema import Frozen

FP8_BLOCK_SCALES = "FP8_BLOCK_SCALES"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


class Model(Frozen):
    """`name` selects references. It is also the checkpoint, unless `path` gives one."""

    name: str
    path: Path | None = None
    revision: str | None = None
    tokenizer: str | None = None


class Checkpoint:
    def __init__(self, model: Model) -> None:
        self.model = model

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        folder = self._locate(_SMALL_FILES)
        if not (folder / "config.json").is_file():
            raise BadInput(f"model {self.model.name!r}: {folder} has no config.json")
        try:
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers has no one type for a wrong value
            raise BadInput(
                f"model {self.model.name!r}: cannot load {folder / 'config.json'}: {_cause(error)}"
            ) from None

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        source = self.model.tokenizer or self._locate(_SMALL_FILES)
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            unparsed = isinstance(error, JSONDecodeError | UnicodeDecodeError)
            if isinstance(error, OSError | ValueError | ImportError) and not unparsed:
                raise BadInput(f"no tokenizer in {source}: {first_line(error)}") from None
            raise BadInput(f"the tokenizer in {source} is truncated or corrupt: {_cause(error)}") from None
        # With no tokenizer files, transformers builds an empty one from the model type.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise BadInput(f"no tokenizer in {source}")
        return tokenizer

    @cached_property
    def folder(self) -> Path:
        """Where the weights are. For a hub model, this downloads them."""
        return self._locate([*_SMALL_FILES, "model*.safetensors"])

    @property
    def dtype(self) -> str:
        dtype = self.config.dtype or self.config.get_text_config().dtype or "float32"
        return str(dtype).removeprefix("torch.")

    @property
    def quant_algo(self) -> str | None:
        stored = getattr(self.config, "quantization_config", None)
        if stored is None:
            return None
        if stored.get("quant_method") == "fp8" and list(stored.get("weight_block_size") or []) == [128, 128]:
            return FP8_BLOCK_SCALES
        raise BadInput(
            f"model {self.model.name!r} is quantised with {stored.get('quant_method')!r}; "
            "only FP8 in 128×128 blocks can be loaded"
        )

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        from transformers import GenerationConfig

        own = self._locate(_SMALL_FILES) / "generation_config.json"
        try:
            config = GenerationConfig.from_pretrained(own.parent) if own.is_file() else self.config.get_text_config()
        except (OSError, ValueError, TypeError) as error:
            raise BadInput(f"{own} is truncated or corrupt: {_cause(error)}") from None
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        return frozenset(token for token in [*ends, self.tokenizer.eos_token_id] if token is not None)

    def weight_files(self) -> list[Path]:
        """The checkpoint's safetensors files, each checked to be whole."""
        from safetensors import SafetensorError, safe_open

        files = sorted(self.folder.glob("*.safetensors"))
        if not files:
            raise BadInput(f"model {self.model.name!r}: {self.folder} has no .safetensors file")
        for file in files:
            try:
                safe_open(file, "pt")
            except SafetensorError as error:
                raise BadInput(f"{file} is truncated or corrupt: {first_line(error)}") from None
        return files

    def fingerprint(self) -> str:
        """Samples each weight file at 256 places: enough to notice other weights, and quick at any size."""
        digest = hashlib.sha256()
        for path in self.weight_files():
            size = path.stat().st_size
            with path.open("rb") as file:
                for place in range(256):
                    file.seek(size * place // 256)
                    digest.update(file.read(4096))
        return digest.hexdigest()[:16]

    def _locate(self, patterns: list[str]) -> Path:
        name, path = self.model.name, self.model.path
        if path is not None:
            if not path.is_dir():
                raise BadInput(f"model {name!r}: no folder {path}")
            return path
        if name == canary.NAME:
            return canary.CHECKPOINT
        return Path(name) if Path(name).is_dir() else self._download(patterns)

    def _download(self, patterns: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download

        name = self.model.name
        try:
            return Path(snapshot_download(name, revision=self.model.revision, allow_patterns=patterns))
        except errors.GatedRepoError:
            raise Unreachable(f"model {name!r} is gated: accept its licence on the hub and log in") from None
        except errors.RevisionNotFoundError:
            raise BadInput(f"model {name!r} has no revision {self.model.revision!r}") from None
        except (errors.HFValidationError, errors.RepositoryNotFoundError):
            raise BadInput(f"unknown model {name!r}: not a folder, a hub model or {canary.NAME!r}") from None
        except OSError:
            raise Unreachable(f"model {name!r} is not a folder, is not cached, and the hub did not serve it") from None


def _cause(error: Exception) -> str:
    """transformers often wraps the error that names the field or the place."""
    return first_line(error.__cause__ or error)
