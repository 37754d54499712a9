#!/usr/bin/env bash
# Unpacks Debian's build of Python's gdbm extension into a folder, for testing the import of old
# pyprob files on a Python that was built without dbm.gnu. It installs nothing and needs no root.
set -euo pipefail
target=$(realpath -m "${1:-$(dirname "$0")/../build/gdbm}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

if ! apt-get download -qq python3-gdbm 2>/dev/null; then
    # The system has no package lists, or stale ones.
    mkdir -p lists/partial cache
    private=(-qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache")
    apt-get "${private[@]}" update
    apt-get "${private[@]}" download python3-gdbm
fi
dpkg-deb --extract python3-gdbm_*.deb files
mkdir -p "$target"
find files -name '_gdbm.*.so' -exec mv -t "$target" {} +
