"""Finds a model class in lm-eval's registry and builds it, with every argument in force."""

import dis
import inspect
import traceback
from importlib.util import find_spec
from typing import Any

import torch
from lm_eval.api.registry import get_model, model_registry

from moeval.engines.checkpoint import Checkpoint
from moeval.util.errors import BadInput, EngineError, MoevalError, Unavailable, first_line, suggestion

TRTLLM = "lm_eval.models.trtllm_causallms"
VLLM = "lm_eval.models.vllm_causallms"
_SGLANG = "lm_eval.models.sglang_causallms"
_API = "lm_eval.models.api_models"
_DEFAULT_LENGTH = 2048  # where those of TensorRT-LLM, SGLang and the APIs stop unless they are told more


def load(checkpoint: Checkpoint, name: str, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model, and the arguments that it was built with."""
    wrapper, model_class = "lm_eval", None
    try:
        model_class = _find(name)
        wrapper = model_class.__module__
        arguments = _arguments(model_class, checkpoint, given)
        _refuse_dropped(model_class, name, {key for key in given if key in arguments})
        return model_class.create_from_arg_obj(arguments), arguments
    except MoevalError:
        raise
    except Exception as error:  # each engine raises its own
        if _not_installed(error, wrapper):
            raise Unavailable(f"lm-eval's {name!r} cannot be loaded here: {first_line(error)}") from None
        # lm-eval passes over a failed import, so that the engine's name is later found undefined.
        if model_class is None or isinstance(error, ImportError | NameError):
            raise EngineError(f"lm-eval's {name!r} has a broken installation: {first_line(error)}") from None
        if isinstance(error, OSError | TypeError | ValueError):
            raise BadInput(f"lm-eval's {name!r} did not load: {first_line(error)}") from None
        raise EngineError(f"lm-eval's {name!r} failed to start: {type(error).__name__}: {first_line(error)}") from error


def descends_from(model_class: type, module: str) -> bool:
    """By name, since importing a wrapper imports its engine."""
    return any(kind.__module__ == module for kind in model_class.__mro__)


def _not_installed(error: BaseException, wrapper: str) -> bool:
    """Whether a whole package is absent. An import that fails inside an installed one is a broken build."""
    while isinstance(error, ImportError) and (earlier := error.__cause__ or error.__context__):
        error = earlier  # lm-eval rewords these
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(m != wrapper and m.partition(".")[0] not in ("moeval", "lm_eval", "importlib") for m in modules):
        return False
    return isinstance(error, ModuleNotFoundError) and not (error.name and find_spec(error.name.partition(".")[0]))


def _find(name: str) -> Any:
    import lm_eval.models  # noqa: F401  (fills the registry)

    if name not in model_registry:
        raise BadInput(f"lm-eval has no model {name!r}{suggestion(name, model_registry.keys())}")
    return get_model(name)


def _constructors(model_class: Any) -> list[Any]:
    """Subclasses pass their other arguments up."""
    own = (vars(kind).get("__init__") for kind in model_class.__mro__)
    return [inspect.unwrap(constructor) for constructor in own if inspect.isfunction(constructor)]


def _arguments(model_class: Any, checkpoint: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    takes = {
        name: parameter.default
        for constructor in reversed(_constructors(model_class))
        for name, parameter in inspect.signature(constructor).parameters.items()
    }
    defaults = _length(model_class, checkpoint, takes | given, given)
    # To the classes for APIs, `model` is a name that the service knows.
    weights = "model" if descends_from(model_class, TRTLLM) else "pretrained"
    if weights in takes and weights not in given:
        defaults[weights] = str(checkpoint.folder)
    if checkpoint.model.tokenizer:
        defaults |= {key: checkpoint.model.tokenizer for key in ("tokenizer", "tokenizer_path") if key in takes}
    if takes.get("trust_remote_code"):
        defaults["trust_remote_code"] = False
    if "softmax_dtype" in takes:
        defaults["softmax_dtype"] = "float32"  # else the model's, and bfloat16's rounding would pass for drift
    if "device" in takes and not torch.cuda.is_available():
        defaults["device"] = "cpu"
    # To a class that does not take them, `dtype` is only declared, and `tokenizer` only builds the prompts.
    return defaults | {key: value for key, value in given.items() if key in takes or key not in ("dtype", "tokenizer")}


def _length(model_class: Any, checkpoint: Checkpoint, values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The model's own context, for a class that would stop short of it."""
    if descends_from(model_class, TRTLLM):
        key, kept_for_output = "max_input_len", values["max_output_len"]
    elif descends_from(model_class, _SGLANG) and "context_length" not in given:
        key, kept_for_output = "max_model_len", 0
    elif descends_from(model_class, _API):
        key, kept_for_output = "max_length", 0
    else:
        return {}
    room = (getattr(checkpoint.config.get_text_config(), "max_position_embeddings", None) or 0) - kept_for_output
    return {key: room} if room > _DEFAULT_LENGTH else {}


def _refuse_dropped(model_class: Any, name: str, keys: set[str]) -> None:
    """Several classes accept any keyword and never look at it, while the run would record it as a setting."""
    used: set[Any] = set()
    dropped: set[str] = set()
    for constructor in _constructors(model_class):
        code, signature = constructor.__code__, inspect.getfullargspec(constructor)
        if "locals" in code.co_names:
            return
        read = set(code.co_cellvars)
        for instruction in dis.get_instructions(code):
            if instruction.opname.startswith("LOAD_FAST"):
                read.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
        named = {*signature.args[1:], *signature.kwonlyargs} - used - dropped
        used, dropped = used | (named & read), dropped | (named - read)
        if signature.varkw:
            if signature.varkw not in read:
                dropped |= keys - used
                break
            used |= keys.intersection(code.co_consts) - dropped  # as in kwargs.pop("name")
        else:
            break  # Python refuses the others, or the last constructor has handed them to its engine
    if refused := sorted(keys & dropped):
        hint = "; it takes `model`" if refused[0] == "pretrained" and "model" in used else suggestion(refused[0], used)
        raise BadInput(f"lm-eval's {name!r} would ignore {', '.join(map(repr, refused))}{hint}")
