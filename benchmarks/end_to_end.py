"""A whole gate at Qwen3-30B-A3B's shape with random weights.

python benchmarks/end_to_end.py stack            moeval's
python benchmarks/end_to_end.py peers            stock lm-eval's
python benchmarks/end_to_end.py generate-batch   transformers' own batching
"""

import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import typer
from lm_eval.models.huggingface import HFLM

import card
import stock
import true_shapes
from moeval import GSM8K, MMLU, Generate, Stack, Task
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.engines.stack.session import open_stack
from moeval.formats.run import PHASES
from moeval.gate.case import data_from_environment
from moeval.tasks.loaded import LoadedTask, Question
from moeval.tasks.scoring import score_item
from moeval.verdict.drift import probe_request

NEW_TOKENS = 256
STACK = Stack(load_format="dummy", max_num_tokens=16384, kv_cache_config={"free_gpu_memory_fraction": 0.95})
app = typer.Typer(add_completion=False)


def timed(label: str, work: Callable[[], Any]) -> Any:
    started = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    print(f"{label}: {time.perf_counter() - started:.1f} s", flush=True)
    return result


def prepare(task: Task, tokenizer: Any) -> tuple[LoadedTask, list[Question]]:
    loaded = LoadedTask(task, data_from_environment(), tokenizer)
    return loaded, list(loaded.questions(loaded.subset(task.samples)))


def spread_routing(model: Any) -> None:
    """Random layers drown small embeddings, and then every token takes the same experts."""
    model.get_input_embeddings().weight.data *= 500


def gsm8k_floor(config: Any, prompts: list[int], limits: card.Limits) -> str:
    """Prefill at the matmul rate; KV and weights at the bandwidth, in the fewest waves that memory allows."""
    layers, size, heads = config.num_hidden_layers, config.hidden_size, config.num_attention_heads * config.head_dim
    kv = 2 * config.num_key_value_heads * config.head_dim
    attention, expert = size * (2 * heads + kv), 3 * size * config.moe_intermediate_size
    active = layers * (attention + config.num_experts_per_tok * expert)
    weight_bytes = 2 * (layers * (attention + config.num_experts * expert) + config.vocab_size * size)
    flops = sum(2 * active * length + 2 * layers * heads * length**2 for length in prompts)
    kv_bytes = 2 * layers * kv * sum(length + NEW_TOKENS / 2 for length in prompts)
    waves = math.ceil(kv_bytes / (torch.cuda.mem_get_info()[1] - weight_bytes))
    parts = (
        flops / limits.flops,
        NEW_TOKENS * kv_bytes / limits.bandwidth,
        NEW_TOKENS * waves * weight_bytes / limits.bandwidth,
    )
    return f"{sum(parts):.1f} s ({parts[0]:.1f} prefill, {parts[1]:.1f} KV reads, {parts[2]:.1f} weight reads)"


@app.command()
def stack(tokenizer: str = true_shapes.GRANITE, profile: bool = False) -> None:
    limits, touched = card.measure_limits(), torch.zeros(2, device="cuda")

    spans: list[tuple[Any, Any]] = []

    def clocked(step: Callable[[Any], Any], batch: Any) -> Any:
        spans.append((torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
        spans[-1][0].record()
        pending = step(batch)
        spans[-1][1].record()
        return pending

    def watch(runner: Any) -> None:
        def count(_: Any, inputs: tuple[torch.Tensor, ...]) -> None:
            touched[0] += torch.zeros(128, device="cuda").scatter_(0, inputs[1].flatten(), 1.0).sum()
            touched[1] += 1

        spread_routing(runner.model)
        runner.step = partial(clocked, runner.step)
        runner.layers[-1].mlp.experts.register_forward_pre_hook(count)

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint(Model(name=str(true_shapes.write(Path(folder), true_shapes.qwen3_30b(), tokenizer))))
        with open_stack(checkpoint, STACK.config(checkpoint), {}, strict=True, hooks=(watch,)) as session:
            answer = partial(session.answer, advance=lambda _: None)
            answer([Generate((7,) * length, 2) for length in (3000, 300, 40)])  # compiles the prefill kernels
            probes = []
            for task in (MMLU(), GSM8K()):
                loaded, questions = timed(f"{task.name}: prompts", partial(prepare, task, checkpoint.tokenizer))
                touched.zero_()
                spans.clear()
                timed(f"{task.name}: {len(questions)} items", partial(run_task, answer, loaded, questions))
                print(
                    f"  {sum(start.elapsed_time(end) for start, end in spans) / 1000:.1f} s within {len(spans)} steps"
                )
                print(f"  an average step reaches {touched[0] / touched[1]:.0f} of the last layer's 128 experts")
                prompts = [question.requests[0].prompt for question in questions[:: len(questions) // 32]]
                probes.append(
                    [
                        probe_request(prompt[1:], prompt[:64], phase, True, True)
                        for prompt in prompts
                        for phase in PHASES
                    ]
                )
            timed("--quick", lambda: list(map(answer, probes)))
            lengths = [len(question.requests[0].prompt) for question in questions]
            print(f"{limits}; {sum(lengths):,} GSM8K prompt tokens")
            print(f"GSM8K's floor: {gsm8k_floor(checkpoint.config, lengths, limits)}")
            print(session.report().counters)
            if profile:
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
                    answer([Generate(question.requests[0].prompt[2:], 16) for question in questions[:96]])
                print(
                    profiler.key_averages().table(
                        sort_by="self_device_time_total", row_limit=14, max_name_column_width=50
                    )
                )


def run_task(answer: Callable[..., Any], loaded: LoadedTask, questions: list[Question]) -> None:
    requests = [replace(r, ignore_eos=True) if isinstance(r, Generate) else r for q in questions for r in q.requests]
    replies = iter(answer(requests))
    for question in questions:
        score_item(loaded, question, [next(replies) for _ in question.requests])


def stock_model(tokenizer: str) -> tuple[Any, Any]:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            true_shapes.qwen3_30b(), dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
    spread_routing(model.eval())
    return transformers.AutoTokenizer.from_pretrained(tokenizer), model


@app.command()
def peers(tokenizer: str = true_shapes.GRANITE, mmlu: int = 256, gsm8k: bool = True, cudnn: bool = True) -> None:
    """lm-eval's `hf` model, without its task loading: MMLU at several batch sizes, then GSM8K at the largest.

    Each is timed with cuDNN's attention and without. --no-cudnn times only the latter, in a third of the time.
    """
    torch.backends.cuda.enable_cudnn_sdp(cudnn)
    encoder, model = stock_model(tokenizer)
    lm = partial(HFLM, model, tokenizer=encoder)
    questions = prepare(MMLU(), encoder)[1]
    for size in (32, 16, 64, 8) if mmlu else ():
        stock.time_task(lm(batch_size=size), "MMLU", questions, steps=1, sampled_items=mmlu)
    questions = prepare(GSM8K(), encoder)[1]
    for size in (256, 192, 128, 64, 32) if gsm8k else ():
        if stock.time_task(lm(batch_size=size), "GSM8K", questions, NEW_TOKENS, sampled_items=size):
            break


@app.command()
def generate_batch(tokenizer: str = true_shapes.GRANITE, gsm8k: int = 32) -> None:
    """transformers' continuous batching, with CUDA graphs."""
    encoder, model = stock_model(tokenizer)
    batched = partial(
        model.generate_batch,
        [list(question.requests[0].prompt) for question in prepare(GSM8K(samples=gsm8k), encoder)[1]],
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(use_cuda_graph=True, max_memory_percent=0.5, max_batch_tokens=2048),
    )
    outputs = timed(f"generate_batch, GSM8K, {gsm8k} items", batched).values()
    if [len(output.generated_tokens) for output in outputs] != [NEW_TOKENS] * gsm8k:
        raise AssertionError("generate_batch left requests unfinished")  # it only logs them
    starts, ends = zip(*(output.lifespan for output in outputs), strict=True)
    print(f"  {max(ends) - min(starts):.1f} s without its start-up")


if __name__ == "__main__":
    app()
