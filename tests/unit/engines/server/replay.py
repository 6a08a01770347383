"""Records what a real server with canary-chat says to a few of each kind of request, and says it again.

cd tests && python -m unit.engines.server.replay NAME URL
"""

import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from moeval import Generate, Score, Server, Task, canary, gate
from moeval.canary import chat
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.formats.requests import Sampling
from moeval.gate.case import Case
from moeval.util.errors import Refused
from unit.engines.fake_server import Fake, listening

MODEL = Model(name=chat.NAME)
FOLDER = Path(__file__).with_name("recorded")
# A request is known by these alone, so that a new field elsewhere needs no new recording.
_TELLING = (
    *("prompt", "messages", "content", "tools", "chat_template_kwargs", "max_tokens", "temperature", "stop", "stream"),
    *("logprobs", "echo", "allowed_token_ids", "logit_bias", "detokenize", "return_token_ids"),
    *("input_ids", "sampling_params", "top_logprobs_num", "logprob_start_len"),
)
_PATH = re.compile(r'"/[^"]*/(checkpoint|[^"/]*\.gguf)"')
_KEPT_SETTING = re.compile(r"version|dtype|quantization$|radix_cache|page_size|^max_|chunked_prefill|algorithm$")
_UNREAD_FIELD = re.compile(r'"bytes":\[[\d,]*\],|,"(created|system_fingerprint)":[^,}]*|,"id":"chatcmpl-\w*"')
_UNREAD_METRIC = re.compile(r"^(?!vllm:(cache_config|prefix_cache|iteration|generation_tokens)|llamacpp:).*\n", re.M)


def key_of(path, body):
    told = {name: body[name] for name in _TELLING if name in body}
    if body.get("top_p", 1) < 1:
        told["top_p"] = body["top_p"]
    if len(told.get("prompt", ())) > 1000:
        told["prompt"] = f"{len(told['prompt'])} tokens"
    return f"{path} {json.dumps(told, ensure_ascii=False)}"


def shortened(path, text):
    if path == "/server_info":
        return json.dumps({key: value for key, value in json.loads(text).items() if _KEPT_SETTING.search(key)})
    return _UNREAD_METRIC.sub("", text) if path == "/metrics" else _UNREAD_FIELD.sub("", text)


@dataclass
class Replay(Fake):
    replies: dict = field(default_factory=dict)
    source: str | None = None  # the URL of the server to record
    unknown: int = 418  # the status for a request that was not recorded, which no check takes for a refusal

    def get(self, path):
        return self.post(path, {})

    def post(self, path, body):
        if (key := key_of(path, body)) not in self.replies and self.source:
            reply = httpx.request("POST" if body else "GET", self.source + path, json=self.named(body), timeout=600)
            self.replies[key] = reply.status_code, _PATH.sub('"canary-chat"', shortened(path, reply.text))
        status, text = self.replies.get(key, (self.unknown, f"record the server again: it was never asked {key}"))
        return status, text.encode()

    def named(self, body):
        """The recording has no path of the machine that made it, and the server may know its model by one."""
        return body | {"model": httpx.get(f"{self.source}/v1/models").json()["data"][0]["id"]} if body else None


def replaying(name, **settings):
    return listening(Replay(replies=json.loads((FOLDER / f"{name}.replies.json").read_text()), **settings))


def engine(url, **settings):
    return Server(url=url, top_logprobs=3, concurrency=1, **settings)


def chat_check(url):
    return gate.check(Case(MODEL, engine(url), (Task(chat.TASKS[0]),), None, canary.REFERENCES, checks=("chat",)))


def answers(url, **settings):
    task = Task(chat.TASKS[0], samples=2, apply_chat_template=True)
    return [item.text for item in gate.run(Case(MODEL, engine(url, **settings), (task,))).tasks[task.name].items]


def decoded(url):
    """The session's report, and its replies by name."""
    checkpoint = Checkpoint(MODEL)
    prompt = tuple(checkpoint.tokenizer.encode("Yesterday at the market I bought"))
    with engine(url).open(checkpoint) as session:

        def ask(request):
            try:
                return session.answer([request], lambda count: None)[0]
            except Refused as refusal:
                return refusal

        greedy = ask(Generate(prompt, 6, top=3))
        requests = {
            "stopped": Generate(prompt, 6, (checkpoint.tokenizer.decode(greedy.tokens[2:3]),)),
            "sampled": Generate(prompt, 6, top=3, sampling=Sampling(0.7)),
            "too long": Generate(prompt * 1000, 1),
            **{end: Generate(prompt, 6, allowed=(end,)) for end in checkpoint.end_tokens},
            **{phase: Score(prompt, greedy.tokens, phase == "decode", top=3) for phase in session.drift_paths},
        }
        return session.report(), {"greedy": greedy} | {name: ask(request) for name, request in requests.items()}


if __name__ == "__main__":
    with listening(recorder := Replay(source=sys.argv[2])) as proxy:
        chat_check(proxy), answers(proxy), answers(proxy, only_chat=True), decoded(proxy)
    lines = [json.dumps({key: reply}, ensure_ascii=False)[1:-1] for key, reply in recorder.replies.items()]
    (FOLDER / f"{sys.argv[1]}.replies.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
