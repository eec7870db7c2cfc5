#!/usr/bin/env bash
# Run the manual's examples for Hugging Face datasets and DALI too. Run scripts/test.sh first.
# They get an environment of their own, since datasets pins an older fsspec.
set -euo pipefail
cd "$(dirname "$0")/.."

readers=${READERS:-$PWD/.venv/readers}
[ -x "$readers/bin/python" ] || python3 -m venv "$readers"
"$readers/bin/python" -m pip install --quiet datasets pillow nvidia-dali-cuda120
SHARDKIT_READERS=$readers/bin/python "${PYTEST:-.venv/bin/pytest}" -q tests/formats/test_readers.py
