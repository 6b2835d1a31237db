"""Stands in for `vllm serve` on loopback. `make sampler-check` holds it to the real one."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig


class RefusalError(Exception):
    pass


class StandIn:
    """Its switches are the server's. Each of `faults` befalls one request for a completion: it is
    a status, "stall", "drop" or "restart". A reply takes at least `seconds`."""

    def __init__(self, root, *, lora=True, dev_mode=True, processed=True, key=None, seconds=0.0):
        self.root, self.key = str(root), key
        self.processed, self.seconds = processed, seconds
        self.faults, self.requests, self.ignores_weights, self.is_down = [], [], False, False
        self.routes = {"/v1/completions": self.complete}
        if lora:
            self.routes |= {
                "/v1/load_lora_adapter": self.load,
                "/v1/unload_lora_adapter": self.unload,
            }
        if dev_mode:
            self.routes["/collective_rpc"] = self.reload
            self.routes["/reset_prefix_cache"] = lambda body: {"success": True}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self.restart()
        handler = type("Handler", (Handler,), {"owner": self})
        server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 256})
        self._server = server(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def restart(self):
        self.model, self.adapters = (
            AutoModelForCausalLM.from_pretrained(self.root, dtype=torch.float32).eval(),
            {},
        )
        self.defaults, self.model.generation_config = (
            self.model.generation_config,
            GenerationConfig(),
        )

    def models(self):
        length = self.model.config.max_position_embeddings
        own = {"id": self.root, "root": self.root, "parent": None, "max_model_len": length}
        return {"data": [own, *({"id": x, "root": x, "parent": self.root} for x in self.adapters)]}

    def load(self, body):
        folder = Path(body["lora_path"])
        if body["lora_name"] in self.adapters:
            raise RefusalError(400)
        if not folder.is_dir():
            raise RefusalError(404)
        config = json.loads((folder / "adapter_config.json").read_bytes())
        weights, merged = load_file(folder / "adapter_model.safetensors"), {}
        for name in (x for x in weights if ".lora_A." in x and not self.ignores_weights):
            own = name.removeprefix("base_model.model.").replace(".lora_A", "")
            change = weights[name.replace("lora_A", "lora_B")] @ weights[name]
            merged[own] = (
                self.model.get_parameter(own) + config["lora_alpha"] / config["r"] * change
            )
        self.adapters[body["lora_name"]] = merged

    def unload(self, body):
        if self.adapters.pop(body["lora_name"], None) is None:
            raise RefusalError(404)

    def reload(self, body):
        file = Path(body["kwargs"]["weights_path"], "model.safetensors")
        if not file.exists():
            raise RefusalError(500)
        if not self.ignores_weights:
            with self._lock:
                self.model.load_state_dict(load_file(file), strict=False)  # it only warns

    def complete(self, body):
        ready_at = time.monotonic() + self.seconds * bool(body.get("stop_token_ids"))
        if body["model"] != self.root and body["model"] not in self.adapters:
            raise RefusalError(404)
        most = body.get("max_tokens", 16)
        if len(body["prompt"]) + most > self.model.config.max_position_embeddings:
            raise RefusalError(400)
        if body.get("temperature", 1) > 2:
            raise RefusalError(400)
        stops = set(body.get("stop_token_ids", ()))
        stops |= set() if body.get("ignore_eos") else {self.defaults.eos_token_id}
        rng, tokens, log_probs = torch.Generator().manual_seed(body.get("seed", 0)), [], []
        with self._lock, torch.no_grad():
            while len(tokens) < most and not stops.intersection(tokens[-1:]):
                ids, weights = (
                    torch.tensor([body["prompt"] + tokens]),
                    self.adapters.get(body["model"], {}),
                )
                raw = torch.func.functional_call(self.model, weights, ids).logits[0, -1]
                token, log_prob = self._draw(raw, body, rng)
                tokens.append(token)
                log_probs.append(log_prob)
        time.sleep(max(0, ready_at - time.monotonic()))
        choice = {"token_ids": tokens, "logprobs": {"token_logprobs": log_probs}}
        return {
            "choices": [choice | {"finish_reason": "stop" if tokens[-1] in stops else "length"}]
        }

    def _draw(self, raw, body, rng):
        temperature = body.get("temperature", self.defaults.temperature or 1.0)
        logits = raw / (temperature or 1)
        if allowed := body.get("allowed_token_ids"):
            logits = logits.where(
                torch.isin(torch.arange(len(raw)), torch.tensor(allowed)), -torch.inf
            )
        if top_k := body.get("top_k", self.defaults.top_k):
            logits = logits.where(logits >= logits.topk(top_k).values[-1], -torch.inf)
        token = int(
            logits.softmax(0).multinomial(1, generator=rng) if temperature else logits.argmax()
        )
        return token, float((logits if self.processed else raw).log_softmax(0)[token])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models":
            self.answer(lambda: self.owner.models())
        else:
            self.send(405 if self.path in self.owner.routes else 404)

    def do_POST(self):
        owner, route = self.owner, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        owner.requests.append((route, body))
        fault = owner.faults.pop(0) if owner.faults and route == "/v1/completions" else None
        if fault == "stall":
            owner._closed.wait()
        elif fault == "restart":
            owner.is_down = True
            time.sleep(0.2)
            owner.restart()
            owner.is_down = False
        elif isinstance(fault, int) or route not in owner.routes:
            self.send(fault or 404)
        elif fault is None:
            self.answer(lambda: owner.routes[route](body))

    def answer(self, work):
        key = self.owner.key
        if self.owner.is_down:
            return
        if key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
            self.send(401)
            return
        try:
            model, result = self.owner.model, work()
            if model is self.owner.model and not self.owner.is_down:
                self.send(200, result)
        except RefusalError as refusal:
            self.send(refusal.args[0])

    def send(self, status, content=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content or {}).encode())

    def log_message(self, *args):
        pass
