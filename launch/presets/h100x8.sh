# 8 x NVIDIA H100 of 80 GB in each node. Not run on that hardware.
backend=cuda
ranks=8
sbatch_options=(--gpus-per-node="${RANKS_PER_NODE:-$ranks}")
# Weights and activations take each other's memory in turn, which would otherwise fragment it.
export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-${PYTORCH_ALLOC_CONF:-expandable_segments:True}}
# By the memory plan, these recompute nothing and leave room for the shadow. A model that fits a GPU is not sharded.
tuned=(vkore_325m:micro_batch_size=32 llama_1b:engine=ddp llama_1b:micro_batch_size=8 qwen3_8b:micro_batch_size=1)
