#!/usr/bin/env bash
# Installs the last commit in four ways, and runs `rankup demo` from each, outside the checkout.
# Usage: installs.sh PYTHON, where PYTHON has pip and lends its torch to the new environments.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
url=git+file://$(git rev-parse --path-format=absolute --git-common-dir)@$(git rev-parse HEAD)
scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH RANKUP_CORE
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

for compiler in cc no-compiler; do
    expected="C core"
    [ $compiler = cc ] || expected="Python (installed without"
    CC=$compiler "$python" -m pip wheel --quiet --no-cache-dir --no-deps --wheel-dir "wheel-$compiler" "$url"
    for source in "wheel-$compiler"/*.whl "$url"; do
        "$python" -m venv --clear --without-pip venv
        # A wheel needs no compiler, however it was built.
        [ "$source" = "$url" ] && installer=$compiler || installer=no-compiler
        CC=$installer "$python" -m pip --python venv/bin/python install --quiet --no-cache-dir "$source"
        # Last on the path, and its own .pth files are not read, so the checkout stays out of sight.
        "$python" -c "$packages" > "$(venv/bin/python -c "$packages")/torch.pth"
        path=$(venv/bin/python -c 'from rankup.backend import native; print(native.describe())')
        [[ $path == "$expected"* ]] || { echo "expected $expected, not $path"; exit 1; }
        venv/bin/rankup demo > demo.log 2>&1 || { cat demo.log; exit 1; }
        echo "ok: ${source##*/}, CC=$compiler: $path"
    done
done
