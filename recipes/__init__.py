"""Whole experiments, one YAML file each."""
