#!/bin/sh
# The GPU figures of the docs, with short turns. Further arguments go to `attncc bench`: suites, --only, --peer, ...
#
#     benchmarks/gpu_table.sh FOLDER [ARGUMENT]...    writes FOLDER/bench.json
#     benchmarks/gpu_table.sh warm [ARGUMENT]...      only fills the caches
set -eu
folder=${1:?usage: gpu_table.sh FOLDER|warm [ARGUMENT]...}
shift
if [ "$folder" = warm ]; then
    set -- --warm "$@"
else
    mkdir -p "$folder"
    set -- --json "$folder/bench.json" "$@"
fi
# There is a process for each core, so each is kept to one thread.
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1
exec python3 -m attncc bench --jobs "$(getconf _NPROCESSORS_ONLN | awk '{print ($1 > 16 ? 16 : $1)}')" \
    --rounds 4 --seconds 0.02 --limit 90 "$@"
