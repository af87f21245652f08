#!/bin/bash
# Rollover under Slurm. This has not been run on a Slurm cluster.
#
#     sbatch run.sbatch project/run.toml runs/mine
#
# Submit it again with the same words, and the run resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --gpus-per-node=4
#SBATCH --time=24:00:00
#SBATCH --no-kill
#SBATCH --signal=B:TERM@120
set -euo pipefail
config=$1 run_dir=$2

RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
here=$(hostname --short)
address=$(hostname --ip-address | cut --delimiter ' ' --fields 1):6379
size=(--num-cpus "$SLURM_CPUS_PER_TASK" --num-gpus "$SLURM_GPUS_ON_NODE")

# The head is on this node, beside the driver. The others join the run as they come up.
ray start --head --node-ip-address "${address%:*}" --port 6379 --include-dashboard false "${size[@]}"
if ((SLURM_JOB_NUM_NODES > 1)); then
  others=$((SLURM_JOB_NUM_NODES - 1))
  srun --nodes "$others" --ntasks "$others" --exclude "$here" --no-kill \
    ray start --block --address "$address" "${size[@]}" &
fi

# With exec, Rollover gets the signal two minutes before the time limit. It then stops, and brings
# its journal back from this node's disk to the shared one.
options=(--address "$address" --set "store.journal_dir=${TMPDIR:-/tmp}/rollover-journals")
if [[ -d $run_dir/journal ]]; then
  exec rollover resume "$run_dir" "${options[@]}"
fi
exec rollover run "$config" --run-dir "$run_dir" "${options[@]}"
