"""Pretrain language models on any accelerator, and see whether it computes the step correctly."""

__version__ = "0.1.0"
__all__ = ["__version__"]
