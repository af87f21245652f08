"""The shapes of published models, for random weights."""

_QWEN3 = {
    **{"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8},
    **{"max_position_embeddings": 40_960},
}
SHAPES = {
    "1.7B": _QWEN3
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "tie_word_embeddings": True},
    "8B": _QWEN3
    | {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36}
    | {"num_attention_heads": 32, "tie_word_embeddings": False},
}
SHAPES["1.7B, 128k"] = SHAPES["1.7B"] | {"max_position_embeddings": 131_072}
