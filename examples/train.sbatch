#!/bin/sh
# One rank in each task, with no MPI plugin and no bfrun:
#     sbatch examples/train.sbatch examples/train_digits.py
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
# For GPUs, add --gpus-per-node=2 above. Each rank then takes the GPU bf.local_rank().

# Only processes that know the secret can join the job, or read its traffic.
BLUEFOG_SECRET=$(python -c 'import secrets; print(secrets.token_hex())')
export BLUEFOG_SECRET
exec srun --mpi=none --kill-on-bad-exit python "$@"
