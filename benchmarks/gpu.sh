#!/usr/bin/env bash
# Runs the tests and the benchmarks on a GPU within a time limit, and writes logs and results to a folder.
#
#   benchmarks/gpu.sh FOLDER [STAGE...] [-- PYTEST OPTIONS FOR THE BENCHMARKS]
#   benchmarks/gpu.sh out ops -- -k 'ffm and criteo4k' --contenders fastfm
#
# Stages, by default all in this order: headline (the ops that have a target), tests, ops, steps (models,
# training steps and fits), limits, untuned.
# Two more run only when named: memcheck and racecheck, the kernels' tests under compute-sanitizer.
# LIMIT is the seconds for everything (570), HEADLINE_LIMIT and TEST_LIMIT those stages' parts (180 and 210),
# and WORKERS the processes. Each failure goes to FOLDER/failures.txt as it happens.
# Whatever has been measured when time runs out is kept. Afterwards:
#
#   python -m benchmarks.report FOLDER/results.json
set -uo pipefail

mkdir -p "${1:?usage: benchmarks/gpu.sh FOLDER [STAGE...] [-- PYTEST OPTIONS]}" || exit
out=$(realpath "$1")
shift
stages=()
while (($#)) && [[ $1 != -- ]]; do
    [[ $1 =~ ^(headline|tests|ops|steps|limits|untuned|memcheck|racecheck)$ ]] || { echo "unknown stage: $1" >&2 && exit 2; }
    stages+=("$1")
    shift
done
((${#stages[@]})) || stages=(headline tests ops steps limits untuned)
options=("${@:2}")
cd "$(dirname "$0")/.." || exit

python=${PYTHON:-python}
grace=15   # from the interrupt to the kill; xdist waits 10 s for a stuck worker
closing=20 # kept back from a limit, for that and for the report
deadline=$((${LIMIT:-570} - closing))
cores=$(env -u OMP_NUM_THREADS nproc)
workers=${WORKERS:-$((cores < 12 ? cores : 12))}
status=0
under=() # a command to run pytest under
# Unless told, Inductor moves Triton's cache, and kernels built before and after it is loaded would not meet.
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$PWD/build/cache/triton}
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$PWD/build/cache/inductor}
export TORCHINDUCTOR_COMPILE_THREADS=1 PYTHONUNBUFFERED=1

# run_pytest NAME SECONDS ARGUMENTS...: interrupted at the limit, so that it still reports its failures.
run_pytest() {
    local log=$out/${log_name:-$1}.log left=$((deadline - SECONDS)) code
    ((left > $2)) && left=$2
    ((left > 5)) || { echo "$1: no time left" && return 124; }
    echo "== $1" >>"$log"
    timeout -s INT -k $grace "$left" "${under[@]}" "$python" -m pytest -q --tb=short --durations=10 \
        -p benchmarks.unattended --failures="$out/failures.txt" -o faulthandler_timeout=120 "${@:3}" >>"$log" 2>&1
    code=$?
    echo "$1: status $code at $SECONDS s: $(tail -n 1 "$log")"
    return $code
}

# measure STAGE SELECTION...: compile in parallel, then time in one process.
measure() {
    local code log_name=benchmarks
    OMP_NUM_THREADS=1 run_pytest "$1-warm-up" $(((deadline - SECONDS) / 2)) \
        -n "$workers" --dist loadgroup "${@:2}" "${options[@]}"
    # Inductor chose these block sizes while the GPU was shared. Let the peers choose again.
    [[ -d $TORCHINDUCTOR_CACHE_DIR ]] && find "$TORCHINDUCTOR_CACHE_DIR" -name '*.best_config' -delete
    for _ in 1 2 3 4 5; do
        run_pytest "$1" $deadline --benchmark-quiet --results="$out/results.json" --resume "${@:2}" "${options[@]}"
        code=$?
        ((code == 0 || code == 5)) || status=1 # 5: the options select nothing here
        ((code == 70 || code == 134 || code == 139)) || break # a lost device or a crash: go on after that case
    done
}

report() {
    [[ -e $out/results.json ]] && "$python" -m benchmarks.report --print-only "$out/results.json" | tee "$out/report.txt"
}

headline() {
    local end=$((SECONDS + ${HEADLINE_LIMIT:-180} - closing))
    deadline=$((end < deadline ? end : deadline)) measure headline benchmarks/test_ops.py -m target
    [[ ${stages[-1]} == headline ]] || report
}

# sanitize TOOL: without torch's caching allocator, whose large blocks would hide an overrun.
sanitize() {
    local under=(compute-sanitizer --tool "$1" --target-processes all --error-exitcode 9)
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=1 run_pytest "$1" $deadline -n "$workers" -k triton \
        tests/ops/test_{every_op,interactions,selection}.py tests/optim/test_rules.py
}

[[ -e $out/results.json ]] && mv --backup=numbered "$out/results.json" "$out/earlier-results.json"
: >"$out/failures.txt"
"$python" -m pip install -q -e . --no-build-isolation --no-deps || exit

for stage in "${stages[@]}"; do
    case $stage in
    headline) headline ;;
    tests) OMP_NUM_THREADS=1 run_pytest tests "${TEST_LIMIT:-210}" -n "$workers" tests benchmarks/tests || status=1 ;;
    ops) measure ops benchmarks/test_ops.py -m 'not untuned' ;;
    steps) workers=$((workers < 6 ? workers : 6)) measure steps benchmarks --ignore benchmarks/test_ops.py \
        --ignore benchmarks/test_limits.py ;;
    limits) measure limits benchmarks/test_limits.py ;;
    untuned) measure untuned benchmarks/test_ops.py -m untuned ;;
    memcheck | racecheck) sanitize "$stage" || status=1 ;;
    esac
done

report
grep -E '^(FAILED|ERROR|UNFINISHED|LOST THE GPU) ' "$out/failures.txt" | cut -c 1-200 | sort -u | head -n 20
exit $status
