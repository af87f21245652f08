"""Loading transformers models and tokenizers, chat templates, and tool call formats."""
