"""Recomputes what the hardware computed, and judges the difference. docs/shadow.md explains how."""
