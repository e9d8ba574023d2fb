#!/bin/sh
# Makes sure that PostgreSQL's server programs and SQLite's shell are here; if it can, also
# PostGIS and Chromium, whose tests are skipped without them.
set -eu

found() {  # tests/server.py looks in the same places
  command -v pg_ctl >/dev/null || ls /usr/lib/postgresql/*/bin/pg_ctl >/dev/null 2>&1
}

wanted=
found || wanted="postgresql postgresql-postgis"
command -v sqlite3 >/dev/null || wanted="$wanted sqlite3"
command -v chromium >/dev/null || wanted="$wanted chromium"

if [ -n "$wanted" ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  echo "Installing $wanted."
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $wanted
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
