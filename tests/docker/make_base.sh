#!/usr/bin/env bash
# Makes a stand-in for python:3.11-slim where no image can be pulled. Needs root and debootstrap.
#
# Usage: tests/docker/make_base.sh TAG
set -euo pipefail

root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

debootstrap --variant=minbase --include=python3,python3-venv,libpython3.11 bookworm "$root" >/dev/null
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,locale,man}

# pip in the image should use the index, and trust the certificates, that pip here does.
{
  echo '[global]'
  if index=${PIP_INDEX_URL:-$(python3 -m pip config get global.index-url 2>/dev/null)}; then
    echo "index-url = $index"
  fi
  if [[ -f ${PIP_CERT:-} ]]; then
    install -m 644 "$PIP_CERT" "$root/etc/pip.crt"
    echo 'cert = /etc/pip.crt'
  fi
} >"$root/etc/pip.conf"

# So should uv, which builds the engine.
variables=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin${index:+ UV_DEFAULT_INDEX=$index}
[[ ! -f $root/etc/pip.crt ]] || variables+=" SSL_CERT_FILE=/etc/pip.crt"

tar -C "$root" -c . | docker import --change "ENV $variables" - "$1"
