#!/bin/bash
# Starts a Ray cluster on a Slurm allocation, runs one mixlab command on it, and stops it.
# Submit it with mixlab's environment activated, from a folder that every node sees:
#   sbatch --nodes=2 infra/slurm.sbatch doctor --gpu
#   sbatch infra/slurm.sbatch run study.yaml --scale paper
# A requeued job resumes. For gated models and data, run `hf auth login` first.
#SBATCH --job-name=mixlab
#SBATCH --nodes=8
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@120
set -euo pipefail

fail() {
    echo "slurm.sbatch: $1" >&2
    exit "${2:-1}"
}

(($#)) || fail "Name a mixlab command, such as: sbatch slurm.sbatch run study.yaml" 2
command -v mixlab >/dev/null || fail "mixlab is not on PATH. Activate its environment first." 2
names=$(scontrol show hostnames "${SLURM_JOB_NODELIST:?Submit this script with sbatch.}")
mapfile -t nodes <<<"$names"
port=${RAY_PORT:-6379}

# The nodes read the token from this file, so it shows in no command line or environment.
token=$(mktemp "$PWD/.ray-token-XXXXXX")
scratch=$(mktemp --dry-run /tmp/mixlab-XXXXXX) # on each node's own disk, and short for sockets
unset RAY_AUTH_TOKEN
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$token RAY_ADDRESS=${nodes[0]}:$port
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}
steps=()
command=

# Slurm would hand on the login node's limit on locked memory, which is too low for RDMA.
srun=(srun --nodes=1 --ntasks=1 --overlap --cpu-bind=none --propagate=NONE)

clean_up() {
    trap '' INT TERM
    for pid in $command "${steps[@]}"; do # mixlab first, while it still has its cluster
        kill "$pid" 2>/dev/null || true
        wait "$pid" || true
    done
    rm -f "$token"
    for node in "${nodes[@]}"; do
        timeout 60 "${srun[@]}" --nodelist="$node" rm -rf "$scratch" &
    done
    wait
}
trap clean_up EXIT
trap 'exit 143' INT TERM
python -P -c 'import secrets; print(secrets.token_hex(32))' >"$token"

start_node() {
    # A node's home holds only its cache. Data moves through artifacts, never through Ray.
    MIXLAB_HOME=${MIXLAB_NODE_HOME:-$scratch/mixlab} "${srun[@]}" --nodelist="$1" \
        python -P -m mixlab.cluster.node "$scratch" --block --object-store-memory=134217728 \
        --min-worker-port=0 --max-worker-port=0 "${@:2}" >&2 &
    steps+=($!)
}

wait_for() {
    local deadline=$((SECONDS + 600)) index
    until "${@:2}" 2>/dev/null; do
        for index in "${!steps[@]}"; do
            kill -0 "${steps[index]}" 2>/dev/null || fail "Ray stopped on ${nodes[index]}."
        done
        ((SECONDS < deadline)) || fail "$1 did not start within ten minutes."
        sleep 1
    done
}

head_listens() {
    (: <>"/dev/tcp/${nodes[0]}/$port")
}

all_joined() {
    timeout 60 python -P -c '
import sys, ray
ray.init(log_to_driver=False)
sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]))' "${#nodes[@]}"
}

start_node "${nodes[0]}" --head --port="$port" --temp-dir="$scratch/ray" --include-dashboard=false
wait_for "Ray's head" head_listens
for node in "${nodes[@]:1}"; do
    start_node "$node" --address="$RAY_ADDRESS"
done
wait_for "A Ray node" all_joined

mixlab "$@" & # in the background, or a signal would wait for it to end
command=$!
status=0
wait "$command" || status=$?
command=
exit "$status"
