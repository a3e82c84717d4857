"""The formats that vktrain stores, written and read in one place. Nothing here imports torch."""
