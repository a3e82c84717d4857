"""One decoder for Llama and Qwen3, written against `Ops`."""
