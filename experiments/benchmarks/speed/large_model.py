"""Writes a model of Qwen2.5-1.5B's shape with random weights, in bf16 as that one is published."""

import torch
import work
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

shape = Qwen2Config(
    vocab_size=151_936,
    hidden_size=1536,
    intermediate_size=8960,
    num_hidden_layers=28,
    num_attention_heads=12,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(work.LARGE_MODEL)
AutoTokenizer.from_pretrained(work.CHAT_MODEL).save_pretrained(work.LARGE_MODEL)
