#!/usr/bin/env bash
# `make test-matrix`: the quick tests on three sets of versions, each installed in another way and outside the checkout.
# Arguments name the rows to run. PYTEST_ARGS narrows the tests, or with `-m slow` picks the others.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv tools
tools/bin/pip install --quiet build uv
git clone --quiet "$checkout" source
tools/bin/python -m build --outdir dist source >build.log

row() {
    local name=$1 extras=$2 url=$3
    shift 3
    echo "== $name"
    "${PYTHON:-python3}" -m venv "$name"
    tools/bin/uv pip install --quiet --compile-bytecode --python "$name/bin/python" "lightning_wandb_xla[$extras] @ $url" "$@"
    # No DNS query from torch.distributed. Not exported, since the installs need DNS.
    RES_OPTIONS=attempts:0 "$name/bin/python" -m lightning_wandb_xla check
    "$name/bin/pip" list 2>/dev/null | grep -E '^(accelerate|pytorch.lightning) '
    # `pytest` and not `python -m pytest`, so that the installed package is the one under test.
    (cd source && "../$name/bin/pytest" --quiet --numprocesses 2 --dist loadfile -m 'not slow and not release' tests ${PYTEST_ARGS:-})
    rm -rf "$name"
}

for name in ${*:-oldest newest no-xla}; do
    case $name in
    oldest) row oldest xla,test "file://$(echo "$work"/dist/*.tar.gz)" \
        lightning==2.6.0 pytorch-lightning==2.6.0 wandb==0.28.2 accelerate==1.8.0 torch==2.9.0 ;;
    newest) row newest xla,test "file://$(echo "$work"/dist/*.whl)" ;;
    no-xla) row no-xla test "git+file://$checkout" ;;
    *) echo "Unknown row '$name'. Use oldest, newest or no-xla." >&2 && exit 2 ;;
    esac
done
