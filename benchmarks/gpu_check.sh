#!/usr/bin/env bash
# Everything that only a GPU can check, within eight minutes and without a network.
#
#   benchmarks/gpu_check.sh [--rehearse] [build] [primitives] [tests] [sanitizer] [benchmark]
#
# It needs nvcc, compute-sanitizer, and a Python with torch, CMake, Ninja, pytest, pytest-xdist,
# Hypothesis and Matplotlib. flash-linear-attention is timed if fla-core is installed, or if
# FLA_WHEEL names its wheel. Each stage's log goes to LOGS. --rehearse runs on the CPU instead.

# shellcheck disable=SC2317  # the stages are called by name
set -uo pipefail
cd "$(dirname "$0")/.." || exit

export PYTHON=${PYTHON:-python3} WORK=$PWD/build/gpu_check DEVICE=cuda PYTHONUNBUFFERED=1
export PYTHONPATH=$WORK/site${PYTHONPATH:+:$PYTHONPATH}
LOGS=${LOGS:-$WORK/logs}

# A stage may take all the time that is left, except what is reserved for the stages after it.
TOTAL_SECONDS=470
STAGES=(build primitives tests sanitizer benchmark)
declare -A reserved=([build]=160 [primitives]=25 [tests]=100 [sanitizer]=55 [benchmark]=130)

install() {
  "$PYTHON" -m pip install --no-index --no-deps --no-build-isolation --disable-pip-version-check \
    --upgrade "$@"
}

all_succeed() {
  local pid status=0
  for pid in "$@"; do wait "$pid" || status=1; done
  return $status
}

at_most() { echo $(($1 < $2 ? $1 : $2)); }

build() {
  rm -f "$WORK/built"
  TORCH_CUDA_ARCH_LIST=$CAPABILITY LINATTN_BUILD_DIR=$WORK/cmake \
    install --verbose --target "$WORK/site" . && touch "$WORK/built"
}

primitives() {
  local source pids=()
  for source in tests/cuda/*_test.cu; do
    local program
    program=$WORK/$(basename "$source" .cu)
    (
      nvcc -std=c++20 -arch="sm_${CAPABILITY/./}" --expt-relaxed-constexpr \
        -I. -Icsrc -Itests/emulator -Itests/cpp \
        "$source" tests/emulator/models.cpp tests/cpp/half.cpp -o "$program" &&
        { [[ $DEVICE == cpu ]] || "$program"; } ||
        { echo "$source failed with status $?" && false; }
    ) &
    pids+=($!)
  done
  all_succeed "${pids[@]}"
}

# Interrupted shortly before its time is up, pytest still reports the failures so far. It first
# waits up to 10 s for its workers.
tests() {
  local files
  mapfile -t files < <(grep -lwE 'device|gpu' tests/python/*/test_*.py)
  OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
    timeout --signal=INT --kill-after=14 $((LIMIT > 15 ? LIMIT - 15 : 1)) \
    "$PYTHON" -m pytest -v --device="$DEVICE" --numprocesses="$(at_most "$CORES" 12)" \
    --dist=worksteal --continue-on-collection-errors --tb=short --durations=10 "${files[@]}"
}

# sanitize TOOL TEST... Without torch's caching allocator, memcheck knows where each tensor ends.
# It would also count the failed API calls with which torch and cuBLAS probe the driver.
sanitize() {
  local tool=$1 under
  shift
  under=(compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=linattn --launch-timeout 0)
  [[ $tool == memcheck ]] && under=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${under[@]}" --report-api-errors no)
  [[ $DEVICE == cpu ]] && under=()
  OMP_NUM_THREADS=1 "${under[@]}" "$PYTHON" -m pytest -q --tb=short --device="$DEVICE" "$@" 2>&1 |
    sed -u "s/^/$tool: /"
}

# The tests are dealt out to several processes, a third of the cores for each tool.
sanitizer() {
  local found names tool hand hands pids=()
  found=$("$PYTHON" -m pytest -q --collect-only --device="$DEVICE" tests/python/kernels/test_cuda.py -k every_kernel) ||
    { echo "$found" && return 1; }
  mapfile -t names < <(grep :: <<<"$found")
  hands=$(at_most $(((CORES + 2) / 3)) ${#names[@]})
  ((hands > 0)) || { echo "No tests among: $found" && return 1; }
  for tool in memcheck racecheck synccheck; do
    for ((hand = 0; hand < hands; hand++)); do
      local n dealt=()
      for ((n = hand; n < ${#names[@]}; n += hands)); do dealt+=("${names[n]}"); done
      sanitize "$tool" "${dealt[@]}" &
      pids+=($!)
    done
  done
  all_succeed "${pids[@]}"
}

benchmark() {
  if [[ -n ${FLA_WHEEL:-} ]]; then
    install --quiet --target "$WORK/peers" "$FLA_WHEEL" || echo "FLA_WHEEL could not be installed."
  fi
  PYTHONPATH=$PYTHONPATH:$WORK/peers \
    "$PYTHON" benchmarks/gpu.py --device "$DEVICE" --seconds $((LIMIT - SECONDS - 10))
}

export -f all_succeed at_most install sanitize "${STAGES[@]}"

slower=1
if [[ ${1:-} == --rehearse ]]; then
  shift
  DEVICE=cpu CAPABILITY=9.0 LINATTN_CUDA=${LINATTN_CUDA:-ON} slower=5
else
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader || { echo "No GPU; try --rehearse" >&2; exit 2; }
  CAPABILITY=$("$PYTHON" -c 'import torch; print(*torch.cuda.get_device_capability(), sep=".")') || exit 2
  LINATTN_CUDA=ON
fi
CORES=$(env -u OMP_NUM_THREADS nproc)
export CAPABILITY CORES LINATTN_CUDA

(($#)) || set -- "${STAGES[@]}"
for_later=0
for stage in "$@"; do
  [[ -v reserved[$stage] ]] || { echo "No stage '$stage'; there are: ${STAGES[*]}" >&2; exit 2; }
  ((for_later += reserved[$stage]))
done
mkdir -p "$WORK" "$LOGS"

failed=0
for stage in "$@"; do
  if [[ $stage != build && $stage != primitives && ! -e $WORK/built ]]; then
    echo "== $stage needs the build; run the stage 'build' first" >&2
    exit 1
  fi
  ((for_later -= reserved[$stage]))
  start=$SECONDS log=$LOGS/$stage.log
  limit=$(((TOTAL_SECONDS - for_later) * slower - start))
  ((limit > 0)) || limit=1
  LIMIT=$limit timeout --kill-after=2 "$limit" bash -o pipefail -c "$stage" >"$log" 2>&1
  status=$?
  took=$((SECONDS - start))
  case $status in
    0) verdict=passed ;;
    124) verdict="RAN OUT OF TIME" ;;
    137) verdict="WAS KILLED" ;;
    *) verdict=FAILED ;;
  esac
  if [[ $stage == benchmark ]]; then
    cat "$log"
  elif ((status != 0)); then
    tail -n 60 "$log"
  fi
  echo "== $stage $verdict on $DEVICE after $took s of $limit; log: $log"
  ((status == 0)) || failed=1
  [[ $status != 0 && $stage == build ]] && break
done
exit $failed
