"""Makes what the recipe starts from: task files, and a very small model with random weights."""

import json
import random
from pathlib import Path

import torch
from drills import DIGITS, RULES
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = ["<end>", "?", *"0123456789 :\n", *RULES, "Effort", "max", "high", "low"]
TEMPLATE = "{% for m in messages %}{{ m.content + (':' if m.role == 'user' else '<end>') }}"
TEMPLATE += "{% endfor %}"


def make_tasks(folder: Path) -> None:
    rng = random.Random(0)
    for rule in RULES:
        numbers = rng.sample(range(10**DIGITS), 2200)
        rows = [json.dumps({"rule": rule, "digits": f"{each:0{DIGITS}}"}) for each in numbers]
        (folder / f"{rule}.jsonl").write_text("\n".join(rows[200:]))
        (folder / f"{rule}-held-out.jsonl").write_text("\n".join(rows[:200]))


def make_model(folder: Path) -> None:
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="?"))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"[A-Za-z]+|[\s\S]"), "isolated")
    inner.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=len(WORDS), num_attention_heads=4, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
