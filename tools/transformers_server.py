"""Streams `transformers`' own `generate` over just enough HTTP for compare_peers.py to time it."""

import argparse
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer


class Streamer(TextStreamer):
    """Sends a chunk for each step's tokens; the base class would wait for whole words."""

    def __init__(self, tokenizer, send):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.send, self.pending = send, ""

    def put(self, value):
        is_prompt = self.next_tokens_are_prompt
        super().put(value)
        if not is_prompt:
            self.send({"choices": [{"text": self.pending}]})
            self.pending = ""

    def on_finalized_text(self, text, stream_end=False):
        self.pending += text
        if stream_end:
            self.send({"choices": [{"text": self.pending}]})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--assistant")
    parser.add_argument("--dtype", default="float32", help="its fastest on a CPU without bfloat16")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model, assistant = (
        name and AutoModelForCausalLM.from_pretrained(name, dtype=args.dtype)
        for name in (args.model, args.assistant)
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()
            prompt, temperature = torch.tensor([body["prompt"]]), body["temperature"]
            options = {"temperature": temperature, "top_k": 0} if temperature else {}
            options |= {"eos_token_id": []} if body.get("ignore_eos") else {}
            tokens = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=body["max_tokens"],
                do_sample=temperature > 0,
                assistant_model=assistant,
                streamer=Streamer(tokenizer, self.event),
                **options,
            )
            self.event({"usage": {"completion_tokens": tokens.shape[1] - prompt.shape[1]}})

        def event(self, chunk):
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    HTTPServer(("127.0.0.1", args.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
