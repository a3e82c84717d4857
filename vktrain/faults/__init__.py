"""Injected faults, as wrappers around ops, blocks and the engine. docs/faults.md lists them."""
