"""A canary on a real server that stays up for several cases."""

import json
from contextlib import contextmanager
from dataclasses import dataclass

from moeval import Server, canary
from moeval.engines.server.process import serve
from servers import canary_gguf, launch

STEP = 256  # tokens; small, so that a canary's prompts are cut into chunks


@dataclass(frozen=True)
class Running:
    model: str
    words: str  # for the result file
    engine: Server


def stated(model, name):
    return json.loads((canary.CHECKPOINTS[model] / f"{name}.json").read_text())


@contextmanager
def vllm(model, folder, *flags, dtype="bfloat16"):
    usual = ["--max-num-batched-tokens", STEP, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    command = launch.vllm(canary.CHECKPOINTS[model], "--dtype", dtype, *usual, *flags).settings["command"]
    with serve(command, folder / "vllm.log", 900) as started:
        yield Running(model, f"vLLM, {dtype}", Server(url=started.url, log=started.log, dtype=dtype, concurrency=32))


@contextmanager
def llama(model, folder, *flags, precision="f32", own_defaults=False):
    """This build has no vector instructions, and is several times faster in float32."""
    gguf = canary_gguf.convert(canary.CHECKPOINTS[model], folder / f"{model}.gguf", precision)
    sampling, context = stated(model, "generation_config"), stated(model, "config")["max_position_embeddings"]
    if not own_defaults:
        flags += ("--temp", sampling.get("temperature", 1), "--top-p", sampling.get("top_p", 1))
        flags += ("--top-k", 0, "--min-p", 0)
    flags += ("--metrics", "--batch-size", STEP, "--flash-attn", "on" if precision == "f32" else "off")
    command = launch.llama(gguf, *flags, context=context, cache=precision).settings["command"]
    with serve(command, folder / "llama.log", 120) as started:
        yield Running(model, f"llama.cpp, {precision}", Server(url=started.url, concurrency=4, max_num_tokens=STEP))


def wrong_template(model, folder):
    """The user's words are given as the system's in canary-chat. The first canary has no roles, and gains a colon."""
    text = (canary.CHECKPOINTS[model] / "chat_template.jinja").read_text()
    wrong = text.replace("'<|' + message.role + '|>'", "'<|' + message.role.replace('user', 'system') + '|>'")
    (file := folder / "wrong.jinja").write_text(wrong.replace("{{ ' ' if", "{{ ': ' if"))
    return file


def confirmed(result, server):
    """Whether a cached prefix and chunked prefill were both tried, and confirmed by the server's counters."""
    [task] = result.tasks.values()
    doubts = [note for note in task.notes if note.startswith(("the engine's counters did not", "consistency was not"))]
    ran = "consistency" in [finding.label for finding in task.stated]
    chunks = "of a long prompt" if server.words.startswith("llama") else "chunked"  # it counts only a lone prompt's
    needed = ("with a cached prefix", chunks, "empty")
    return ran and not any(words in note for note in doubts for words in needed)
