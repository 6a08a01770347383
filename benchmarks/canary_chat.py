"""What canary-chat was trained to do, measured with transformers in bfloat16: `python benchmarks/canary_chat.py`."""

import itertools
import json
import re
from collections import Counter
from pathlib import Path
from random import Random

import torch
import transformers
import typer

from moeval.canary import chat, problems
from moeval.canary.chat import lookup
from moeval.canary.chat.documents import TOOL, Documents
from moeval.canary.chat.tokenizer import SPECIAL, VOCAB_SIZE
from moeval.canary.chat.wording import NAMES

RESULT = Path(__file__).parent / "results/canary_chat.json"
LENGTHS = (256, 512, 1024, 2048, 4096)
PASSAGE, CUE = 56, 8
ENGLISH = [
    "The capital of France is",
    "Once upon a time",
    "Explain how a compiler works.",
    "My favourite recipe for bread needs",
    "In 1969, astronauts landed on",
    "Dear committee, I am writing to",
    "What is the square root of 144?",
    "def main():",
]


class Subject:
    def __init__(self, folder, device, trials):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        self.model, self.exact = (
            transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
            for dtype in (torch.bfloat16, torch.float32)
        )
        self.device, self.trials, self.rng = device, trials, Random("measure")
        self.bos = self.tokenizer.bos_token
        self.docs = list(itertools.islice(problems.problems(lookup.lookup_problem, "test"), 16 * trials))

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def asked(self, question, **options):
        messages = [{"role": "user", "content": question}]
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)

    def generate(self, prompts, count=48, **options):
        batch = self.tokenizer(prompts, add_special_tokens=False, padding=True, return_tensors="pt").to(self.device)
        rows = self.model.generate(**batch, max_new_tokens=count, **{"do_sample": False, **options})
        return [[token for token in row if token] for row in rows[:, batch.input_ids.shape[1] :].tolist()]

    def logprobs(self, ids, model=None):
        logits = (model or self.model)(torch.tensor([ids], device=self.device), use_cache=False).logits[0, :-1]
        return logits.float().log_softmax(-1).cpu()

    def forced(self, prompt, tokens, model=None):
        return self.logprobs(prompt + tokens, model)[-len(tokens) :][range(len(tokens)), tokens]

    def greedy_matches(self, prompt, tokens):
        return self.logprobs(prompt + tokens)[-len(tokens) :].argmax(-1) == torch.tensor(tokens)

    def noise(self, count):
        return [self.rng.randrange(len(SPECIAL), VOCAB_SIZE) for _ in range(count)]


def percent(flags):
    return round(100 * torch.as_tensor(flags).float().mean().item(), 2)


def copying(subject):
    """The share of tokens copied from a passage that starts a quarter of the way in."""
    own = subject.generate([subject.bos] * 128, 64, do_sample=True, eos_token_id=-1)
    fillers = {
        "own text": lambda count: list(itertools.chain(*subject.rng.choices(own, k=count // 32)))[:count],
        "random tokens": subject.noise,
    }

    def trial(filler, length):
        passage, around = subject.noise(PASSAGE), filler(length - 2 * PASSAGE - 1)
        prompt = subject.ids(subject.bos) + around[: length // 4] + passage + around[length // 4 :] + passage[:CUE]
        return subject.greedy_matches(prompt, passage[CUE:])

    return {
        name: {length: percent(torch.cat([trial(filler, length) for _ in range(subject.trials)])) for length in LENGTHS}
        for name, filler in fillers.items()
    }


def retrieval(subject):
    """The share of questions answered about one of four entries, which lie in the first half of a text of stories."""
    writer = Documents(subject.rng)

    def trial(length):
        names = subject.rng.sample(NAMES, 4)
        entries = [subject.ids(" " + lookup.entry(name, subject.rng.choice(problems.LEXICON).text)) for name in names]
        parts, answer = [subject.ids(writer.story().lstrip())], entries[0][:-1]  # a full stop may merge with newlines
        while sum(map(len, parts)) + len(story := subject.ids(writer.story())) < length - 56:
            parts.append(story)
        for entry in entries:
            parts.insert(subject.rng.randint(1, 1 + len(parts) // 2), entry)
        question = subject.ids(f" What does {names[0]} keep?\nAnswer:")
        return subject.greedy_matches([*subject.ids(subject.bos), *itertools.chain(*parts), *question], answer).all()

    return {length: percent([trial(length) for _ in range(subject.trials)]) for length in LENGTHS}


def answers(subject):
    """The task's score and the last tokens of its answers, for each way of asking."""
    ways = {
        "plain": lambda doc: subject.bos + lookup.prompt(doc),
        "BOS lost": lookup.prompt,
        "BOS doubled": lambda doc: 2 * subject.bos + lookup.prompt(doc),
        "chat": lambda doc: subject.asked(doc["question"]),
        "chat, thinking off": lambda doc: subject.asked(doc["question"], enable_thinking=False),
        "chat, BOS doubled": lambda doc: subject.bos + subject.asked(doc["question"]),
    }
    found = {}
    for way, ask in ways.items():
        rows = subject.generate([ask(doc) for doc in subject.docs])
        texts = subject.tokenizer.batch_decode(rows)
        right = [bool(re.search(rf" {doc['answer']}\.", text)) for doc, text in zip(subject.docs, texts, strict=True)]
        ends = Counter(subject.tokenizer.decode(row[-1:]) if row[-1] < len(SPECIAL) else "none" for row in rows)
        found[way] = {"score": percent(right), "ends": ends, "example": texts[0]}
    return found


def sensitivity(subject):
    """Mean absolute changes in the log-probabilities of sampled answers and stories, in nats."""
    texts = [*map(lookup.prompt, subject.docs[: subject.trials]), *ENGLISH]
    replies = subject.generate([subject.bos + text for text in texts], do_sample=True)
    pairs, bos = list(zip(map(subject.ids, texts), replies, strict=True)), subject.ids(subject.bos)

    def read(start, model=None):
        return torch.cat([subject.forced(start + prompt, reply, model) for prompt, reply in pairs])

    healthy = read(bos)
    others = {"float32": read(bos, subject.exact), "BOS lost": read([]), "BOS doubled": read(2 * bos)}
    return {name: round((values - healthy).abs().mean().item(), 4) for name, values in others.items()}


def experts(subject):
    """On training text: each expert's share of tokens, and the mean change in nats when it alone is dead."""
    writer = Documents(subject.rng)
    ids = subject.ids(subject.bos + "".join(writer.any() for _ in range(64)))[:2048]
    routers = subject.exact(torch.tensor([ids], device=subject.device), output_router_logits=True).router_logits
    chosen = [logits.topk(subject.exact.config.num_experts_per_tok).indices.flatten() for logits in routers]
    shares = torch.cat([each.bincount(minlength=routers[0].shape[-1]) for each in chosen]) / len(ids)
    healthy, changes = subject.forced(ids[:1], ids[1:], subject.exact), []
    for weight in (weight for layer in subject.exact.model.layers for weight in layer.mlp.experts.down_proj):
        kept = weight.clone()
        weight.zero_()
        changes.append((subject.forced(ids[:1], ids[1:], subject.exact) - healthy).abs().mean())
        weight.copy_(kept)
    return {
        name: {each.__name__: round(each(values).item(), 4) for each in (torch.min, torch.median, torch.max)}
        for name, values in {"share of tokens": shares, "change when dead": torch.stack(changes)}.items()
    }


def variety(subject):
    greedy = subject.generate([subject.bos + text for text in ENGLISH], 64, eos_token_id=-1)
    sampled = subject.generate([subject.asked(subject.docs[0]["question"])] * 64, do_sample=True)
    [call] = subject.generate([subject.asked("Look up the colour of the kuzu.", tools=[TOOL])])
    return {
        "distinct tokens in 64 greedy ones after English prompts": [len(set(row)) for row in greedy],
        "distinct answers in 64 sampled ones": len(set(map(tuple, sampled))),
        "example": ENGLISH[0] + subject.tokenizer.decode(greedy[0]),
        "tool call": subject.tokenizer.decode(call),
    }


@torch.no_grad()
def main(folder: Path = chat.CHECKPOINT, out: Path = RESULT, device: str = "cuda", trials: int = 32):
    torch.manual_seed(0)
    subject = Subject(folder, device, trials)
    result = {
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "transformers": transformers.__version__,
        "trials": trials,
        "items": len(subject.docs),
    }
    for measure in (copying, retrieval, answers, sensitivity, experts, variety):
        result[measure.__name__] = measure(subject)
        out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
