#!/usr/bin/env bash
# Install the last commit outside the checkout, and use it.
#   test_install.sh                 from a wheel and from a git URL, with no extras, and run the main job
#   test_install.sh oldest PYTHON   with the oldest dependencies that setup.cfg allows, and run the tests
#   test_install.sh newest PYTHON   likewise with the newest
# The last two need uv. More arguments go to pytest.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$project" clone
cp clone/.python-version .

if [ $# = 0 ]; then
  python3 -m venv build
  build/bin/pip wheel --quiet --no-deps ./clone
  for source in shardkit-*.whl "git+file://$project"; do
    python3 -m venv --clear env
    env/bin/pip install --quiet "$source"
    rm -rf out
    env/bin/python clone/scripts/make_corpus.py words images 2000
    env/bin/shardkit write images/manifest.txt out --holdout val=5% --quiet
    env/bin/shardkit verify out --quiet
    env/bin/python - <<'PYTHON'
import shardkit

data = shardkit.open("out")
assert sum(len(batch["image"]) for batch in data.batches(64, size=(32, 100), workers=2)) == len(data)
for loader, extra in (data.tf_dataset, "tensorflow"), (data.torch_loader, "torch"):
    try:
        loader(64)
    except ImportError as error:
        assert f"pip install '.[{extra}]'" in str(error)
    else:
        raise SystemExit(f"{extra} is installed")
PYTHON
    echo "Works from $source"
  done
  exit
fi

resolution=$([ "$1" = oldest ] && echo lowest-direct || echo highest)
"$2" -m venv env
export VIRTUAL_ENV=$work/env
uv pip install --quiet --resolution "$resolution" --editable './clone[s3,gcs,azure,http,sftp,dask,lmdb,parquet,tensorflow,torch]'
uv pip freeze --quiet --exclude-editable >pins.txt
uv pip install --quiet --constraint pins.txt gcp-storage-emulator hypothesis 'moto[s3,server]' \
  mfusepy pytest pytest-timeout pytest-xdist tfrecord webdataset accelerate albumentations jax lightning transformers
env/bin/python --version
grep -iE '^(numpy|fsspec|opencv|pillow|tensorflow|s3fs|dask|msgspec|zlib.ng|lmdb)' pins.txt | xargs
cd clone
../env/bin/pytest -q -n 2 "${@:3}"
