# 8 x Ascend 910B in each node. Not run on that hardware. It needs CANN, torch-npu and the CPU build of torch.
# Sites name these devices as they like in Slurm, so give --gres yourself.
backend=ascend
ranks=8

# Newer releases of CANN install into cann/, and older ones into ascend-toolkit/.
for cann in "${ASCEND_ROOT:-/usr/local/Ascend}"/{cann,ascend-toolkit}/set_env.sh; do
    if [[ -z $ASCEND_HOME_PATH && -f $cann ]]; then
        source "$cann"
        break
    fi
done
# An op without a kernel is then an error, and is not computed on the host. It is read when torch is imported.
export TORCH_NPU_FALLBACK_CPU_DISABLE=${TORCH_NPU_FALLBACK_CPU_DISABLE:-1}
# Huawei's recommendation. 1 launches kernels more slowly, and may need less memory.
export TASK_QUEUE_ENABLE=${TASK_QUEUE_ENABLE:-2}
# Under Slurm, the time for one step and a checkpoint. A step of a large model may take minutes here.
WARNING_SECONDS=${WARNING_SECONDS:-600}
