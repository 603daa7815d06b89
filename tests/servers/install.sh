#!/usr/bin/env bash
# Installs PostgreSQL, PgBouncer and Java where they are missing. --where prints PostgreSQL's folder.
#
# PostgreSQL 18 comes from conda-forge if micromamba is here. The rest, and otherwise the system's
# own PostgreSQL, come from Debian or Ubuntu.
set -euo pipefail

# Root's server runs as nobody, who cannot read root's home.
prefix=$( ((EUID)) && echo "${XDG_CACHE_HOME:-$HOME/.cache}" || echo /opt)/sqlsim-postgresql-18

where() {
    local found
    for found in "$prefix/bin/initdb" "$(command -v initdb)" $(ls -rv /usr/lib/postgresql/*/bin/initdb 2>/dev/null); do
        [[ -x $found ]] && dirname "$(realpath "$found")" && return
    done
    return 1
}

if [[ ${1:-} == --where ]]; then
    where
    exit
fi

if [[ ! -x $prefix/bin/initdb ]] && command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge postgresql=18
fi

missing=()
where >/dev/null || missing+=(postgresql)
PATH=$PATH:/usr/sbin command -v pgbouncer >/dev/null || missing+=(pgbouncer)
command -v java >/dev/null || missing+=(default-jre-headless)
command -v ps >/dev/null || missing+=(procps) # Spark's launcher calls it
((${#missing[@]})) || exit 0

if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
    echo "The server tests need: ${missing[*]}. Install them and run this again." >&2
    exit 1
fi
export DEBIAN_FRONTEND=noninteractive
apt-get update --quiet
if [[ ${missing[0]} == postgresql ]]; then
    # The tests start a server of their own, so the package need not make and start one.
    apt-get install --quiet --yes --no-install-recommends postgresql-common
    setting=/etc/postgresql-common/createcluster.d/sqlsim.conf
    mkdir -p "${setting%/*}"
    echo "create_main_cluster = false" >"$setting"
    trap 'rm -f "$setting"' EXIT
fi
apt-get install --quiet --yes --no-install-recommends "${missing[@]}"
