#!/usr/bin/env bash
# Everything that only a GPU can check, within eight minutes and without a network.
#
#   benchmarks/gpu_check.sh [--rehearse] [stage ...]
#
# It needs nvcc, compute-sanitizer, and a Python with torch, CMake, pytest and fla-core; FLA_WHEEL
# may name a wheel of the last. Each stage's log goes to LOGS. --rehearse runs on the CPU instead.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

export PYTHON=${PYTHON:-python3} WORK=$PWD/build/gpu_check DEVICE=cuda PYTHONUNBUFFERED=1
export PYTHONPATH=$WORK/site${PYTHONPATH:+:$PYTHONPATH}
LOGS=${LOGS:-$WORK/logs}
declare -A seconds=([build]=170 [primitives]=20 [tests]=100 [sanitizer]=70 [benchmark]=110)

install() { "$PYTHON" -m pip install --no-index --no-deps --no-build-isolation --upgrade --target "$WORK/site" "$@"; }

build() {
  [[ -z ${FLA_WHEEL:-} ]] || install "$FLA_WHEEL" || return
  # The peer tunes its kernels, and caches the choice, while the GPU has nothing else to do.
  [[ $DEVICE == cpu ]] || timeout --foreground 160 "$PYTHON" benchmarks/gpu_peers.py &
  LINATTN_CUDA=ON LINATTN_BUILD_DIR=$WORK/cmake install --verbose . || return
  wait
}

primitives() {
  nvcc -std=c++20 -arch=sm_80 --expt-relaxed-constexpr -I. -Icsrc -Itests/emulator -Itests/cpp \
    tests/cuda/primitives_test.cu tests/emulator/models.cpp tests/cpp/half.cpp -o "$WORK/primitives" &&
    { [[ $DEVICE == cpu ]] || "$WORK/primitives"; }
}

all_succeed() {
  local pid status=0
  for pid in "$@"; do wait "$pid" || status=1; done
  return $status
}

# A process for each file, since the float64 reference on the CPU takes most of the time. Those
# that need Hypothesis or Matplotlib are left to `make test`.
tests() {
  local file pids=()
  for file in $(grep -lE '^def test_.*\((device|gpu)' tests/python/test_*.py); do
    grep -qE '^from (hypothesis|matplotlib)' "$file" && continue
    OMP_NUM_THREADS=1 "$PYTHON" -m pytest -q --device="$DEVICE" "$file" &
    pids+=($!)
  done
  all_succeed "${pids[@]}"
}

sanitizer() {
  local tool pids=()
  for tool in memcheck racecheck synccheck; do
    local under=(compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=linattn)
    [[ $DEVICE == cpu ]] && under=()
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${under[@]}" \
      "$PYTHON" -m pytest -q --device="$DEVICE" tests/python/test_cuda.py -k every_kernel &
    pids+=($!)
  done
  all_succeed "${pids[@]}"
}

benchmark() { "$PYTHON" benchmarks/gpu.py --device "$DEVICE"; }

export -f all_succeed install build primitives tests sanitizer benchmark

slower=1
if [[ ${1:-} == --rehearse ]]; then
  DEVICE=cpu slower=5
  shift
else
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader || { echo "No GPU; try --rehearse" >&2; exit 2; }
fi
(($#)) || set -- build primitives tests sanitizer benchmark
mkdir -p "$WORK" "$LOGS"

failed=0
for stage in "$@"; do
  [[ -v seconds[$stage] ]] || { echo "No stage '$stage'; there are: ${!seconds[*]}" >&2; exit 2; }
  start=$SECONDS log=$LOGS/$stage.log
  timeout --kill-after=2 $((seconds[$stage] * slower)) bash -c "$stage" >"$log" 2>&1
  status=$?
  case $status in
    0) verdict=passed ;;
    124 | 137) verdict="RAN OUT OF TIME" ;;
    *) verdict=FAILED ;;
  esac
  [[ $status == 0 && $stage != benchmark ]] || tail -n 60 "$log"
  echo "== $stage $verdict on $DEVICE after $((SECONDS - start)) s; log: $log"
  ((status == 0)) || failed=1
  [[ $status != 0 && $stage == build ]] && break
done
exit $failed
