"""`python -m vktrain` and `torchrun -m vktrain`."""

from vktrain.cli import main

main()
