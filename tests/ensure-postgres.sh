#!/bin/sh
# Makes sure that PostgreSQL's server programs are here. tests/server.py looks in the same places.
set -eu

found() {
  command -v pg_ctl >/dev/null || ls /usr/lib/postgresql/*/bin/pg_ctl >/dev/null 2>&1
}

if ! found && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  echo "Installing PostgreSQL's server programs."
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq postgresql
fi

if ! found; then
  cat >&2 <<'END'
The tests start a PostgreSQL server of their own (14 or newer), and pg_ctl is missing. Install it:
  Debian, Ubuntu:  sudo apt-get install postgresql
  Fedora:          sudo dnf install postgresql-server postgresql-contrib
  macOS:           brew install postgresql@17 && brew link --force postgresql@17
END
  exit 1
fi
