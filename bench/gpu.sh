#!/usr/bin/env bash
# Checks or times the kernels on an NVIDIA GPU, without a network. docs/gpu-runs.md is the manual.
#
#   bench/gpu.sh check|time [--rehearse]
set -uo pipefail
cd "$(dirname "$0")/.." || exit

case "$*" in
check | time) rehearsal=false ;;
"check --rehearse" | "time --rehearse") rehearsal=true ;;
*) echo "usage: bench/gpu.sh check|time [--rehearse]" >&2 && exit 2 ;;
esac
command=$1
python=${PYTHON:-python3}
out=${OUT:-build/gpu}
deadline=${DEADLINE:-510} # Seconds from the start. The report and the archive take a few more.
work=build/gpu-work/$command

if ! $rehearsal && ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
  echo "torch finds no NVIDIA GPU. Add --rehearse to run without one." >&2
  exit 2
fi

rm -rf "$work" "$out/$command".{txt,tar.gz}
mkdir -p "$work" "$out" build/gpu-work/path || exit
touch "$work/stages"
# Nothing is installed, so the packages are imported from this tree.
ln -sfn "$PWD/models" build/gpu-work/path/dstl_models
export PYTHONPATH=$PWD:$PWD/build/gpu-work/path:$PWD/bench${PYTHONPATH:+:$PYTHONPATH}
export PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1

if $rehearsal; then
  export CUDA_VISIBLE_DEVICES='' TRITON_INTERPRET=1 DSTL_BENCH_REHEARSAL=1
  cuda=emulated triton=interpreted cores=1 shortened=(--first 6)
else
  cuda=gpu-cuda triton=gpu-triton cores=$(env -u OMP_NUM_THREADS nproc) shortened=()
fi

# Runs a command until a percentage of the deadline, and notes how it ended.
stage() { # name, percentage, command
  local name=$1 seconds=$((deadline * $2 / 100 - SECONDS)) status=124 verdict
  shift 2
  if ((seconds > 0)); then
    # timeout stops the command's whole process group, workers and compilers included.
    timeout --kill-after 5 $seconds "$@" >"$work/$name.log" 2>&1 &
    echo $! >"$work/$name.pid"
    wait $!
    status=$?
    rm -f "$work/$name.pid"
  fi
  case $status in
  0) verdict=passed ;;
  124) verdict="STOPPED by the deadline" ;;
  143) verdict=INTERRUPTED ;;
  *) verdict="FAILED with status $status" ;;
  esac
  # A stage whose tests were all skipped has shown nothing.
  if [[ $status == 0 && -e $work/$name.outcomes ]] && ! grep -q ^passed "$work/$name.outcomes"; then
    verdict="FAILED, as no test ran" status=1
  fi
  echo "$name $verdict at $SECONDS s$(count_outcomes "$name")" | tee -a "$work/stages"
  return $status
}

count_outcomes() { # name
  [[ -s $work/$1.outcomes ]] || return 0
  cut -d ' ' -f 1 "$work/$1.outcomes" | sort | uniq -c | awk '{ printf ", %s %s", $1, $2 }'
}

# A stage of pytest. The array `launcher` may hold a program to run it under.
launcher=()
pytest_stage() { # name, percentage, arguments
  stage "$1" "$2" "${launcher[@]}" "$python" -m pytest -q -p no:cacheprovider -p harness.stage \
    --outcomes="$work/$1.outcomes" --tb=short --continue-on-collection-errors \
    "${shortened[@]}" "${@:3}"
}

# The same in worker processes, which are replaced if a test crashes, hangs or breaks the context.
worker_stage() { # name, percentage, share of the cores in percent, arguments
  local workers=$(((cores * $3 + 99) / 100))
  pytest_stage "$1" "$2" -n $((workers > 14 ? 14 : workers < 1 ? 1 : workers)) --maxschedchunk 1 \
    --max-worker-restart 1000 --test-seconds 180 "${@:4}"
}

fingerprint() {
  find csrc CMakeLists.txt setup.py dstl_ops -type f \( ! -path 'dstl_ops/*' -o -name '*.so' \) |
    sort | xargs cat | cksum
}

build() {
  if $rehearsal; then
    stage build 50 env PYTHONPATH="tests:$PYTHONPATH" "$python" -c \
      "import emulation; emulation.build_emulation()"
  else
    nvidia-smi >"$work/nvidia-smi.log" 2>&1
    local architecture target stamp=build/gpu-work/built
    architecture=$("$python" -c "import torch; print('%d%d' % torch.cuda.get_device_capability())")
    target="$architecture $("$python" --version)"
    if [[ $(cat $stamp 2>/dev/null) != "$target $(fingerprint)" ]]; then
      CUDAARCHS=$architecture stage build 50 "$python" setup.py build_ext --inplace &&
        echo "$target $(fingerprint)" >$stamp
    fi
  fi
}

sanitize() { # tool, back end, options of the tool
  local launcher=("${sanitizer[@]}" --tool "$1" "${@:3}")
  $rehearsal && launcher=()
  # Without the caching allocator each tensor, and each array of a workspace, has its own bounds.
  # These tests launch few kernels but ours, so none is filtered out.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 pytest_stage "$1-$2" 80 tests/test_sanitizer.py -k "$2"
}

self_check() { # back end, percentage
  stage "self-check-$1" "$2" "$python" -m dstl_ops --check "$1"
}

check_kernels() {
  local suite=(tests --ignore=tests/models --ignore=tests/test_sanitizer.py --breadth-first)
  local sanitizer=(compute-sanitizer --error-exitcode 1 --print-limit 20 --launch-timeout 0)
  local memcheck=(--padding 256 --destroy-on-device-error kernel --report-api-errors no)

  self_check "$($rehearsal && echo cpu || echo cuda)" 60
  # Nothing in these stages is timed, so they share the machine.
  worker_stage "tests-$cuda" 80 25 "${suite[@]}" -k "$cuda and not host_sync" &
  worker_stage "tests-$triton" 80 40 "${suite[@]}" -k "$triton and not host_sync" &
  # Some container runtimes do not let compute-sanitizer reach the GPU.
  if $rehearsal || stage sanitizer-attaches 80 "${sanitizer[@]}" --report-api-errors no \
    "$python" -c "import torch; torch.ones(1, device='cuda').item()"; then
    sanitize memcheck "$cuda" "${memcheck[@]}" &
    sanitize memcheck "$triton" "${memcheck[@]}" &
    sanitize racecheck "$cuda" &
    sanitize synccheck "$cuda" &
  fi
  wait
  $rehearsal && return
  # Triton's kernels are compiled by now.
  self_check triton 92
  # These tests race the host against the GPU, so they have the machine to themselves.
  worker_stage host-sync 100 0 "${suite[@]}" -k host_sync
}

time_kernels() {
  local rows=(bench)
  $rehearsal && rows+=(-k "op[lmmd-trained and 32x32 or test_training_step[lmmd")
  worker_stage warm 50 90 "${rows[@]}" --warm
  worker_stage time 100 0 "${rows[@]}" --results="$work/results.jsonl"
}

summarise() {
  echo "bench/gpu.sh $command$($rehearsal && echo ', rehearsed without a GPU or compute-sanitizer')"
  cat "$work/stages"
  local name
  awk '$2 ~ /^FAILED/ || /[0-9] failed/ { print $1 }' "$work/stages" | while read -r name; do
    printf '\n%s:\n' "$name"
    {
      grep -m 8 ^failed "$work/$name.outcomes" 2>/dev/null || tail -n 8 "$work/$name.log"
      grep -m 3 -E '^========= \S' "$work/$name.log"
    } | awk '!seen[$0]++' | cut -c -240
  done
  echo
  if [[ $command == check ]]; then
    cat "$work"/self-check-*.log 2>/dev/null
  else
    cat "$work/report.log"
  fi
}

finish() {
  trap '' INT TERM HUP
  local file
  for file in "$work"/*.pid; do
    [[ -e $file ]] && kill "$(cat "$file")"
  done 2>/dev/null
  wait
  rm -f "$work"/*.pid
  if [[ $command == time ]]; then
    deadline=$((SECONDS + 30))
    stage report 100 "$python" bench/report.py "$work/results.jsonl" --preview "$work"
  fi
  summarise >"$out/$command.txt"
  tar -czf "$out/$command.tar.gz" -C "$work/.." "$command"
  printf '\n' && cat "$out/$command.txt"
  # Warming only saves time later, so it may be stopped.
  ! grep -qvE '^(\S+ passed|warm STOPPED)' "$work/stages"
  exit
}

trap 'echo "run INTERRUPTED at $SECONDS s" >>"$work/stages"; finish' INT TERM HUP
build
if [[ $command == check ]]; then check_kernels; else time_kernels; fi
finish
