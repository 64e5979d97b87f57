#!/usr/bin/env bash
# Everything that only a GPU can check, without a network.
#
#   benchmarks/gpu_check.sh [--rehearse] [build] [primitives] [check] [tests] [sanitizer] [benchmark]
#
# Without a stage it runs all. Stages may be separate commands, as long as `build` has run before.
# --rehearse tries the script itself on the CPU. It needs nvcc, compute-sanitizer, and a Python with
# torch and the packages that `needs` lists below.
#
#   PYTHON             by default that of the project's .venv, if there is one, or else python3
#   LINATTN_BUILD_DIR  CMake's folder; by default the one that make uses with that .venv
#   LOGS               where each stage's log goes
#   WHEELS             a folder of wheels, which take precedence over the installed packages
#
# The tests need a recent transformers, and the benchmark times flash-linear-attention if it finds
# fla-core. For a machine without them, download the wheels elsewhere, for that machine's Python:
#
#   pip download --no-deps --only-binary=:all: --python-version 3.12 \
#     --platform manylinux2014_x86_64 --dest wheels fla-core==0.6.2 'transformers==5.27.*' \
#     huggingface-hub httpx2 httpcore2 truststore kernels tomlkit
#
# That is enough where an older transformers and einops are installed. Otherwise drop --no-deps for
# transformers, and add einops.

# shellcheck disable=SC2317  # the stages are called by name
set -uo pipefail
cd "$(dirname "$0")/.." || exit

STAGES=(build primitives check tests sanitizer benchmark)
declare -A needs=(
  [build]="pip setuptools wheel" [primitives]="" [check]="" [benchmark]=""
  [tests]="pytest xdist hypothesis einops onnx onnxruntime" [sanitizer]="pytest"
)
export WORK=$PWD/build/gpu_check PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
export LIMIT=540 # seconds, after which a stage is stopped
export BENCHMARK_SECONDS=270
LOGS=${LOGS:-$WORK/logs}

install() {
  "$PYTHON" -m pip install --no-index --no-deps --no-build-isolation --disable-pip-version-check "$@"
}

# carry FOLDER FIND_TEST... installs those of the wheels in WHEELS, and puts them on the path.
carry() {
  local folder=$WORK/$1 wheels
  shift
  [[ -n ${WHEELS:-} ]] || return 0
  mapfile -t wheels < <(find "$WHEELS/" -type f -name '*.whl' "$@")
  rm -rf "$folder"
  ((${#wheels[@]} == 0)) || install --quiet --no-compile --target "$folder" "${wheels[@]}" || return
  PYTHONPATH=$folder:$PYTHONPATH
}

all_succeed() {
  local pid status=0
  for pid in "$@"; do wait "$pid" || status=1; done
  return "$status"
}

at_most() { echo $(($1 < $2 ? $1 : $2)); }

build() {
  rm -rf "$WORK/site"
  TORCH_CUDA_ARCH_LIST=$CAPABILITY install --verbose --target "$WORK/site" .
}

primitives() {
  local source pids=()
  for source in tests/cuda/*_test.cu; do
    local program
    program=$WORK/$(basename "$source" .cu)
    (
      nvcc -std=c++20 -arch="sm_${CAPABILITY/./}" --expt-relaxed-constexpr \
        -I. -Icsrc -Itests/emulator -Itests/cpp \
        "$source" tests/emulator/models.cpp tests/cpp/half.cpp -o "$program" || exit
      [[ $DEVICE == cpu ]] || "$program" || { echo "$source failed with status $?" && false; }
    ) &
    pids+=($!)
  done
  all_succeed "${pids[@]}"
}

check() { "$PYTHON" -m linattn.check --device "$DEVICE"; }

# flash-linear-attention stays off the path, since transformers would run its kernels. Interrupted
# shortly before its time is up, pytest still reports the failures so far, after it has waited up
# to 10 s for its workers. A rehearsal collects the two slowest folders, but does not run them.
tests() {
  local status fewer=()
  [[ $DEVICE == cpu ]] && fewer=(--deselect=tests/python/{kernels,torch})
  carry packages ! -name 'fla*' || return
  OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
    timeout --signal=INT --kill-after=14 $((LIMIT - SECONDS - 15)) \
    "$PYTHON" -m pytest -v -ra --device="$DEVICE" --numprocesses="$(at_most "$CORES" 12)" \
    --dist=worksteal --continue-on-collection-errors --tb=short --durations=10 "${fewer[@]}" |
    tee "$WORK/pytest.log"
  status=$?
  if grep -E '^SKIPPED.*(could not import|required is)' "$WORK/pytest.log"; then
    echo "These tests did not run, for want of a package. Install it, or put its wheel in WHEELS."
    return 1
  fi
  return "$status"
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

# The calls are dealt out to several processes, a third of the cores for each tool.
sanitizer() {
  local found names tool hand hands pids=()
  found=$("$PYTHON" -m pytest -q --collect-only --device="$DEVICE" \
    tests/python/kernels/test_every_kernel.py::test_a_call_gives_finite_results) ||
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
  local where=(--device cuda)
  [[ $DEVICE == cpu ]] && where=(--rehearse)
  carry peers -name 'fla*' || return
  "$PYTHON" benchmarks/run.py "${where[@]}" --seconds "$BENCHMARK_SECONDS"
}

export -f all_succeed at_most carry install sanitize "${STAGES[@]}"

refuse() {
  echo "gpu_check.sh: $*" >&2
  exit 2
}

# check_needs STAGE... refuses unless all that these stages need is there.
check_needs() {
  local stage modules=(torch) programs=() program missing
  for stage in "$@"; do
    [[ -v needs[$stage] ]] || refuse "there is no stage '$stage', only: ${STAGES[*]}"
    read -ra modules <<<"${modules[*]} ${needs[$stage]}"
    [[ $stage == primitives ]] && programs+=(nvcc)
    [[ $stage == sanitizer && $DEVICE == cuda ]] && programs+=(compute-sanitizer)
  done
  for program in "$PYTHON" "${programs[@]}"; do
    command -v "$program" >/dev/null || refuse "$program is not on PATH"
  done
  missing=$("$PYTHON" -c 'import importlib.util, sys
print(*sorted({name for name in sys.argv[1:] if not importlib.util.find_spec(name)}))' "${modules[@]}")
  [[ -z $missing ]] ||
    refuse "$PYTHON lacks: $missing. Run 'make test' to set up .venv, or name another in PYTHON."
  [[ -z ${WHEELS:-} || -d $WHEELS ]] || refuse "WHEELS names no folder: $WHEELS"
}

if [[ ${1:-} == --rehearse ]]; then
  export DEVICE=cpu
  shift
else
  export DEVICE=cuda
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader || refuse "no GPU; try --rehearse"
fi
(($#)) || set -- "${STAGES[@]}"
if [[ -z ${PYTHON:-} && -x .venv/bin/python ]]; then
  PYTHON=$PWD/.venv/bin/python LINATTN_BUILD_DIR=${LINATTN_BUILD_DIR:-$PWD/build/venv}
fi
export PYTHON=${PYTHON:-python3} LINATTN_BUILD_DIR=${LINATTN_BUILD_DIR:-$WORK/cmake}
export PYTHONPATH=$WORK/site${PYTHONPATH:+:$PYTHONPATH}
export PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
check_needs "$@"

if [[ $DEVICE == cpu ]]; then
  CAPABILITY=9.0 # as in .ci/run, whose build can then be reused
  LINATTN_CUDA=${LINATTN_CUDA:-ON} LIMIT=$((5 * LIMIT))
else
  CAPABILITY=$("$PYTHON" -c 'import torch; print(*torch.cuda.get_device_capability(), sep=".")') ||
    refuse "torch cannot use the GPU"
  LINATTN_CUDA=ON
fi
CORES=$(env -u OMP_NUM_THREADS nproc)
export CAPABILITY CORES LINATTN_CUDA
mkdir -p "$WORK" "$LOGS"

failed=0
for stage in "$@"; do
  [[ $stage == build || $stage == primitives || -d $WORK/site/linattn ]] ||
    refuse "the stage '$stage' needs the stage 'build' to have passed"
  start=$SECONDS log=$LOGS/$stage.log
  timeout --kill-after=2 "$LIMIT" bash -o pipefail -c "$stage" >"$log" 2>&1
  status=$?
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
  echo "== $stage $verdict on $DEVICE after $((SECONDS - start)) s; log: $log"
  ((status == 0)) || failed=1
  [[ $status != 0 && $stage == build ]] && break
done
exit $failed
