#!/usr/bin/env bash
# Install everything into .venv, then run lint, types and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --no-compile --editable '.[dev]'
# Compiled files are written on first import, for the few modules that are used.
unset PYTHONDONTWRITEBYTECODE
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/lint-imports --no-cache --no-logo
.venv/bin/pytest -q -n 2 "$@"
