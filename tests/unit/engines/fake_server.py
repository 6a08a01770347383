"""Serves the toy model in the manner of each real server: `python fake_server.py PORT` runs it alone."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from unit.engines import toy

TRTLLM_FIELDS = {
    *("model", "prompt", "max_tokens", "temperature", "top_p", "n", "seed", "stop", "stream", "echo", "logprobs"),
    *("presence_penalty", "frequency_penalty", "top_k", "min_p", "repetition_penalty", "skip_special_tokens"),
}


@dataclass
class Fake:
    dialect: str = "vllm"  # or sglang, trtllm, old-trtllm, llama
    noise: float = 0.0
    decode_noise: float = 0.0  # from the second generated token on
    most_listed: int = 20
    key: str | None = None
    models: tuple = ("served",)
    # Given the body and the reply, returns (status, headers, content) to send instead; a status of 0 hangs up.
    tamper: object = None
    bodies: list = field(default_factory=list)

    def complete(self, body):
        self.bodies.append(body)
        wanted = body.get("logprobs")
        if "trtllm" in self.dialect and set(body) - TRTLLM_FIELDS:
            return 400, {"message": "Extra inputs are not permitted"}
        if wanted and (wanted > self.most_listed or self.dialect == "old-trtllm"):
            return 400, {"message": "too many logprobs"}
        prompt = tuple(body["prompt"])
        tokens, rows, reason = self.generate(prompt, body)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        text = toy.decode(tokens)
        for stop in body["stop"]:
            text = text.partition(stop)[0]
        if body["echo"] and self.dialect in ("vllm", "sglang"):
            earlier = [toy.logprobs(prompt[:at], self.noise) for at in range(1, len(prompt))]
            tokens, rows = prompt + tokens, [None, *earlier, *rows]
        listed = self.listing(tokens, rows, body) if wanted else None
        return 200, {"choices": [{"text": text, "finish_reason": reason, "logprobs": listed}], "usage": usage}

    def generate(self, prompt, body):
        tokens, rows = (), []
        while len(tokens) < body["max_tokens"]:
            rows.append(toy.logprobs(prompt + tokens, self.noise + (self.decode_noise if tokens else 0)))
            tokens += (int(rows[-1].argmax()),)
            if tokens[-1] == toy.END or any(stop in toy.decode(tokens) for stop in body["stop"]):
                return tokens, rows, "stop"
        return tokens, rows, "length"

    def listing(self, tokens, rows, body):
        def top(row):
            return [int(row.argmax())] if body["logprobs"] == 1 else np.argsort(-row)[: body["logprobs"]].tolist()

        def name(token):
            by_id = self.dialect == "vllm" and body.get("return_tokens_as_token_ids")
            return f"token_id:{token}" if by_id else toy.decode([token])

        def entry(token, row):
            return {"id": token, "token": name(token), "logprob": row[token]}

        pairs = list(zip(tokens, rows, strict=True))
        if self.dialect == "llama":
            return {
                "content": [entry(t, row) | {"top_logprobs": [entry(u, row) for u in top(row)]} for t, row in pairs]
            }
        return {
            "tokens": list(map(name, tokens)),
            "token_logprobs": [None if row is None else row[token] for token, row in pairs],
            "top_logprobs": [None if row is None else {name(u): row[u] for u in top(row)} for row in rows],
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {}, {"data": [{"id": name} for name in self.server.fake.models]})

    def do_POST(self):
        fake, body = self.server.fake, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if fake.key and self.headers["Authorization"] != f"Bearer {fake.key}":
            return self.send(401, {}, {"message": f"bad key in {self.headers['Authorization']}"})
        status, reply = fake.complete(body)
        self.send(*((fake.tamper and fake.tamper(body, reply)) or (status, {}, reply)))

    def send(self, status, headers, content):
        if not status:
            return
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for header in ({"Content-Length": len(content)} | headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, fake, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.fake = fake


@contextmanager
def listening(fake):
    with Listener(fake) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    worker = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])  # as stubborn as a stuck GPU worker
    print("pids", os.getpid(), worker.pid, "key", os.environ.get("MOEVAL_API_KEY"), flush=True)
    Listener(Fake(), int(sys.argv[1])).serve_forever()
