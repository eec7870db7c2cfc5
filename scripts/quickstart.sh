#!/usr/bin/env bash
# Install shardkit into .venv, generate 1,000 word images in example/, and convert them.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --editable .
.venv/bin/python scripts/make_corpus.py words example/images 1000
.venv/bin/shardkit write example/images/manifest.txt example/out --shard-size 400
.venv/bin/shardkit info example/out
