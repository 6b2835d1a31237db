"""Judges an exported model with plain transformers, and none of ppo-gym's code.

    python experiments/benchmarks/judge_sentiment.py EXPORTED_FOLDER PROMPTS [STARTING_MODEL]

Samples 16 tokens at temperature 1 after each line of a .txt, or each "prompt" of a .jsonl. Prints
the classifier's score, the KL per reply to the starting model (by default distilgpt2), and how
varied and fluent the replies are. For the figures before training, judge the starting model.
"""

import json
import math
import sys
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

START = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@torch.no_grad()
def sample(model, start, tokenizer, prompts):
    """Replies, and for each its KL, its log-prob under `start` and its length."""
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    ids = model.generate(
        **batch, do_sample=True, top_k=0, max_new_tokens=16, pad_token_id=tokenizer.eos_token_id
    )
    reply = ids[:, batch.input_ids.shape[1] :]
    is_end = reply == tokenizer.eos_token_id
    real = is_end.cumsum(1) - is_end.long() == 0
    mask = torch.cat([batch.attention_mask, real], dim=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}

    def log_prob(scorer):
        logits = scorer(ids, **inputs, logits_to_keep=reply.shape[1] + 1).logits[:, :-1]
        return (logits.log_softmax(-1).gather(-1, reply[..., None])[..., 0] * real).sum(1)

    at_start = log_prob(start)
    kl = torch.zeros(len(ids)) if model is start else log_prob(model) - at_start
    replies = tokenizer.batch_decode(reply, skip_special_tokens=True)
    return list(zip(replies, kl.tolist(), at_start.tolist(), real.sum(1).tolist(), strict=True))


def main(folder, prompts_file, start_name=START):
    prompts = Path(prompts_file).read_text("utf-8").splitlines()
    if prompts_file.endswith(".jsonl"):
        prompts = [json.loads(line)["prompt"] for line in prompts]
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    start = AutoModelForCausalLM.from_pretrained(start_name)
    model = start if folder == start_name else AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    batches = (prompts[i : i + 64] for i in range(0, len(prompts), 64))
    rows = [row for batch in batches for row in sample(model, start, tokenizer, batch)]
    replies, kls, log_probs, lengths = zip(*rows, strict=True)
    texts = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    classify = pipeline("text-classification", CLASSIFIER, top_k=None, batch_size=64)
    scores = torch.tensor(
        [x["score"] for labels in classify(texts) for x in labels if x["label"] == "POSITIVE"]
    )
    pairs = [pair for reply in replies for pair in pairwise(reply.lower().split())]
    print(
        f"score {scores.mean():.3f} +/- {scores.std() / len(scores) ** 0.5:.3f}, "
        f"KL {sum(kls) / len(kls):.2f}, distinct replies {len(set(replies)) / len(rows):.1%}, "
        f"distinct word pairs {len(set(pairs)) / len(pairs):.1%}, "
        f"perplexity under the start {math.exp(-sum(log_probs) / sum(lengths)):.0f}"
    )
    for text in texts[:: max(1, len(texts) // 6)]:
        print("   ", repr(text))


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
