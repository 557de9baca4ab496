#!/bin/bash
# Runs a command beside a Dask cluster that lasts as long as it does. Submit it from an
# environment that has gpuflow, and that every node can read:
#
#   GPUFLOW_INTERFACE=ib0 sbatch --nodes 2 --gpus-per-node 4 slurm.sbatch python job.py
#
# The command finds the scheduler in DASK_SCHEDULER_ADDRESS. Each GPU gets a worker; without GPUs,
# each node gets one, with --cpus-per-task threads. Only the job has the cluster's TLS key.
#SBATCH --job-name=gpuflow
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
set -euo pipefail
: "${1:?give the command to run}"

if ((SLURM_JOB_NUM_NODES > 1)); then
    interface=${GPUFLOW_INTERFACE:?name the network interface that joins the nodes, such as ib0}
else
    interface=${GPUFLOW_INTERFACE:-lo}
fi
export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-$interface}

gpus=${SLURM_GPUS_ON_NODE:-0}

is_configured() {
    python -c 'import dask, sys; sys.exit(not dask.config.get(sys.argv[1], None))' "$1"
}

# Other users' jobs can reach these ports. The key travels in the environment, which srun passes on.
if ! is_configured distributed.comm.tls.ca-file; then
    key=$(openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256)
    cert=$(openssl req -x509 -days 365 -subj /CN=gpuflow -key <(echo "$key"))
    export DASK_DISTRIBUTED__COMM__{REQUIRE_ENCRYPTION=True,DEFAULT_SCHEME=tls,TLS__CA_FILE="$cert"}
    export DASK_DISTRIBUTED__COMM__TLS__{SCHEDULER,WORKER,CLIENT}__{CERT="$cert",KEY="$key"}
    # This key is meant to keep strangers out, so it need not cost the workers NCCL.
    if ((gpus)) && [[ $NCCL_SOCKET_IFNAME != lo ]] && ! is_configured gpuflow.transport; then
        export DASK_GPUFLOW__TRANSPORT=nccl
    fi
fi

scratch=$(mktemp -d)
started=()
trap 'kill "${started[@]}" 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT

dask scheduler --interface "$interface" --port 0 --dashboard-address 127.0.0.1:8787 \
    --scheduler-file "$scratch/scheduler.json" --preload gpuflow.dashboard.preload &
started+=($!)
until [[ -s $scratch/scheduler.json ]]; do
    kill -0 "${started[0]}" # ends the job if the scheduler could not start
    sleep 0.2
done
DASK_SCHEDULER_ADDRESS=$(python -c '
import json, sys
print(json.load(sys.stdin)["address"])' <"$scratch/scheduler.json")
export DASK_SCHEDULER_ADDRESS

if ((gpus)); then
    worker=(dask cuda worker) device=cuda
else
    worker=(dask worker --nthreads "$SLURM_CPUS_PER_TASK") device=cpu
fi
export DASK_GPUFLOW__DEVICE=$device

# Some versions of srun do not inherit --cpus-per-task.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" "${worker[@]}" "$DASK_SCHEDULER_ADDRESS" \
    --interface "$interface" --no-dashboard --dashboard-address 127.0.0.1:0 --death-timeout 120 &
started+=($!)

# An engine starts with the workers that are there.
python -c '
import sys, distributed
with distributed.Client() as client:
    client.wait_for_workers(int(sys.argv[1]), timeout=300)' $((SLURM_JOB_NUM_NODES * (gpus ? gpus : 1)))
gpuflow info --scheduler "$DASK_SCHEDULER_ADDRESS"
status=0
"$@" || status=$?

# Workers that are killed, or outlive the scheduler, make a good job's log end in errors.
timeout 30 python -c '
import distributed
with distributed.Client() as client:
    client.retire_workers(list(client.nthreads()))' || true
timeout 30 tail --follow --pid "${started[1]}" /dev/null || true
exit "$status"
