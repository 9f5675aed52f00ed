#!/usr/bin/env bash
# Installs nbtasks from a wheel on conda-forge's Pythons, and tests it away from the source.
#   test-on-conda.sh short|tutorials VERSION...
# The short form on 3.11 has the old libraries that Colab and Celery 5.5 hold in place.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD form=$1
shift

if ! command -v micromamba >/dev/null; then
    echo "micromamba is not installed, so conda-forge's Pythons are not tested."
    [ -z "${CI:-}" ]
    exit
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python -m build --wheel --outdir "$work" . >/dev/null
wheel=$(echo "$work"/*.whl)
cp -r tests notebooks docs ./*.md "$work"
cd "$work"

for version in "$@"; do
    prefix=$root/.venv-conda-$version-$form
    [ -x "$prefix/bin/python" ] || micromamba create --quiet --yes --prefix "$prefix" --override-channels \
        --channel conda-forge "python=$version" pip
    pip=("$prefix/bin/python" -m pip install --quiet --root-user-action ignore)
    pinned=(--constraint "$root/constraints.txt")
    tests=("tests/test_docs.py::test_a_pages_code_runs[README.md]" tests/codec/test_syntax.py)
    if [ "$form" = tutorials ]; then
        "${pip[@]}" "${pinned[@]}" "${wheel}[tutorials]" pytest nbval
        tests+=(--nbval --nbval-current-env notebooks)
    elif [ "$version" = 3.11 ]; then
        grep -vE '^(ipywidgets|jupyterlab-widgets|widgetsnbextension|redis|kombu|tzdata)==' "$root/constraints.txt" >older.txt
        "${pip[@]}" --constraint older.txt "$wheel" pytest ipykernel "ipywidgets==7.7.1" "redis==5.2.1" "kombu==5.5.2"
        tests+=(tests/display/test_live_views.py tests/store/redis/test_tls.py tests/integrations/celery/test_fleet_tls.py -k "not amqp")
    else
        "${pip[@]}" "${pinned[@]}" "$wheel" pytest ipykernel
        tests+=(tests/worker/test_multiprocessing.py)
    fi
    "${pip[@]}" --force-reinstall --no-deps "$wheel"
    PATH=$prefix/bin:$PATH python -m pytest -q -ra -p no:cacheprovider "${tests[@]}"
done
