#!/usr/bin/env bash
# Builds one wheel of the last commit, and runs `rankup demo` from it on each Python, outside the checkout.
# Each gets the newest torch that it can have. Usage: pythons.sh UV PYTHON...
set -euo pipefail
uv=$(realpath --no-symlinks "$1")
shift
mapfile -t pythons < <(realpath --no-symlinks "$@")
scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
git archive --prefix=source/ HEAD | tar --extract --directory "$scratch"
cd "$scratch"
unset PYTHONPATH RANKUP_CORE
export XDG_STATE_HOME=$scratch/state

# expect STATUS TEXT ARGUMENT...
expect() {
    local status=0
    XDG_CACHE_HOME=$scratch/cache venv/bin/rankup "${@:3}" > output 2>&1 || status=$?
    if [ $status != "$1" ] || ! grep --quiet "$2" output; then
        cat output
        echo "failed: rankup ${*:3} exited with $status; expected $1 and '$2'"
        exit 1
    fi
}

"$uv" build --quiet --wheel --python "${pythons[0]}" --out-dir . source
wheel=$(echo ./*.whl)
for python in "${pythons[@]}"; do
    "$uv" venv --quiet --clear --python "$python" venv
    "$uv" pip install --quiet --python venv "${wheel}[torch]"
    expect 0 loss demo
    expect 0 loss demo --backend rankup
    expect 1 'user-exception (certain; rank 1' demo --fault crash --report crash.html
    expect 1 'rank-stalled (.*; rank 1' demo --fault hang
    expect 1 user-exception explain state/rankup/runs/*/rank-1.log
    venv/bin/python -c 'import platform, torch; from rankup.backend import native
print(f"ok: Python {platform.python_version()}, torch {torch.__version__}, {native.describe()}")'
done
