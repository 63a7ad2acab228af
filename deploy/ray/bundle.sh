#!/usr/bin/env bash
# bundle.sh PYTHON [EXTRAS]: writes dist/ray, which bundled.yaml sends to the nodes.
set -euo pipefail
python=$1 extras=${2:-}
case $extras in
    "" | tpu | cuda) ;;
    *) echo "EXTRAS must be tpu, cuda or empty, not '$extras'" >&2 && exit 2 ;;
esac

rm -rf dist/ray
"$python" -m build --quiet --sdist --no-isolation --outdir dist/ray
# A node that joins next month must get the same JAX as the rest. Ray stays the cluster's own.
grep -v '^ray==' constraints.txt >dist/ray/constraints.txt

# Ray reuses an environment whose requirements read the same, so they carry the archive's digest.
cd dist/ray
read -r digest archive < <(sha256sum -- *.tar.gz)
on_node='${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}'
cat >requirements.txt <<END
--constraint $on_node/constraints.txt
sliceway${extras:+[$extras]} @ file://$on_node/$archive#sha256=$digest
END
echo "Wrote dist/ray. Submit with --runtime-env deploy/ray/bundled.yaml"
