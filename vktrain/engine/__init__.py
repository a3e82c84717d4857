"""Computes and applies a step across ranks."""
