"""Tiny random models with a byte tokenizer, made on the spot, and plain forward passes on them."""

import asyncio

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from rollouts.types.messages import Message
from synth.pydoc_site import render_site
from tests.sites import serve, survey

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END = 1
VOCABULARY = 258
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # large, so that attending to the wrong tokens shows in the logits
    "bos_token_id": 0,
    "eos_token_id": END,
    "pad_token_id": None,
}
LATENT = {
    **{"num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": None},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 6, "v_head_dim": 10},
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gpt2": {},
    "mistral": {"sliding_window": 7},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma3_text": {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 2},
    "kimi_linear": LATENT | HYBRID | {"linear_head_dim": 8, "linear_num_heads": 2},
    "qwen3_next": HYBRID
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "shared_expert_intermediate_size": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
HYBRIDS = ["kimi_linear", "qwen3_next"]
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4
"""The KV of one token in the tiny Llama."""


def tokenizer(template=CHATML):
    symbols = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=inner,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=template,
    )


def save_model(folder, family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_multimodal(folder, family="qwen3_5", **changes):
    """Like Qwen3.5, it has a vision tower and a multi-token head, which no causal model loads."""
    torch.manual_seed(0)
    rope = {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
    text = SIZES | FAMILIES["qwen3_next"] | {"rope_parameters": rope} | changes
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, **changes)
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    add_tensors(folder, {"mtp.fc.weight": torch.randn(32, 64).bfloat16()})
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    tokenizer().save_pretrained(folder)
    return folder


def add_tensors(folder, tensors):
    file = folder / "model.safetensors"
    own = {name: each.clone() for name, each in load_file(file).items()}
    save_file(own | tensors, file, metadata={"format": "pt"})


def stored_tensors(folder):
    """Every tensor in the folder's files, as a server would find them."""
    files = [load_file(file) for file in folder.glob("model*.safetensors")]
    tensors = {name: each for file in files for name, each in file.items()}
    assert len(tensors) == sum(map(len, files))
    return tensors


def save_graph(folder):
    with serve(render_site()) as site:
        asyncio.run(survey(folder, site.url))


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def plain_logprobs(model, token_ids, temperature=1.0):
    """Each token's log-probability, by transformers alone. The first has none, and gets 0."""
    ids = torch.tensor(token_ids)
    logprobs = torch.log_softmax(model(ids[None]).logits[0, :-1] / temperature, dim=-1)
    return torch.cat([torch.zeros(1), logprobs.gather(1, ids[1:, None])[:, 0]])


@torch.no_grad()
def logprob_gaps(run_dir, rows, temperature):
    """Each stored log-probability's distance from a plain pass on its version's checkpoint."""
    gaps = []
    for version in {version for row in rows for version in row["versions"]} - {None}:
        model = load(run_dir / f"checkpoints/v{version}")
        for row in (row for row in rows if version in row["versions"]):
            plain = plain_logprobs(model, row["token_ids"], temperature).tolist()
            tokens = zip(row["versions"], row["logprobs"], plain, strict=True)
            gaps += [abs(stored - fresh) for own, stored, fresh in tokens if own == version]
    return gaps


def user(text):
    return [Message("user", text)]
