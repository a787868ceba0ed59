#!/usr/bin/env bash
# Runs manual_benchmark on the 108 cases of the sweep, which append to manual_benchmark_out.csv in
# the current folder. Flags given here go to every run, and override the sweep's own.
#
#   sweep_parameters.sh [path of manual_benchmark] [flags]
set -euo pipefail

benchmark="$(dirname "$0")/../build/bin/benchmarks/manual_benchmark"
if [[ $# -gt 0 && $1 != -* ]]; then
  benchmark=$1
  shift
elif [[ -x bin/benchmarks/manual_benchmark ]]; then
  benchmark=bin/benchmarks/manual_benchmark
fi
if ! command -v "$benchmark" >/dev/null; then
  echo "$benchmark is not a program: build manual_benchmark, or pass its path first" >&2
  exit 1
fi

for alpha in 0 1.05 1.15; do
  for rows in 1000000 10000000; do
    for width in 32 128; do
      for batch in 1024 32768 131072; do
        for hotness in 1 16 64; do
          shape=(--alpha "$alpha" --num_categories "$rows" --embed_width "$width"
            --batch_size "$batch" --hotness "$hotness")
          echo "${shape[*]}"
          "$benchmark" "${shape[@]}" --iterations 15 --enable_csv "$@"
        done
      done
    done
  done
done
