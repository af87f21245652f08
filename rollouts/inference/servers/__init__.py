"""vLLM and SGLang as engines. Nothing here imports either, or torch."""
