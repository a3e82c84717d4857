# 32 Rebellions ATOM chips in one node: eight ATOM-Max cards of four. Not run on that hardware.
# It needs torch-rbln and the CPU build of torch. For 32 chips in four nodes, set RANKS_PER_NODE=8.
# Sites name these devices as they like in Slurm, so give --gres yourself.
backend=rebellions
ranks=32

# An op that does not compile is then an error, and is not computed on the host.
export TORCH_RBLN_DISABLE_FALLBACK=${TORCH_RBLN_DISABLE_FALLBACK:-all}
# The library then does not scan every operand for NaN. The backend keeps those from the chip.
export TORCH_RBLN_DEPLOY=${TORCH_RBLN_DEPLOY:-ON}
