#!/usr/bin/env bash
# Run the store suite against OpenSSH, SeaweedFS (S3) and Azurite (Azure), all on 127.0.0.1. Run scripts/test.sh first.
# Programs that are not on PATH are installed: sshd with apt, weed with micromamba and azurite with npm.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

servers=${SERVERS:-$PWD/.venv/servers}
PATH=$PATH:/usr/sbin:$servers/weed/bin:$servers/azurite/node_modules/.bin

if ! command -v sshd >/dev/null; then
    [ "$(id -u)" = 0 ] || { echo "Install OpenSSH's server first: sudo apt-get install openssh-server" >&2; exit 1; }
    apt-get install --yes --no-install-recommends openssh-server
fi
command -v weed >/dev/null || micromamba create --yes --quiet --prefix "$servers/weed" --channel conda-forge seaweedfs
command -v azurite-blob >/dev/null || npm install --silent --prefix "$servers/azurite" azurite

exec "${PYTHON:-.venv/bin/python}" scripts/real_stores.py -q tests/storage/test_stores.py "$@"
