# shellcheck shell=bash
# Sourced by every script in scripts/.

set -euo pipefail
shopt -s nullglob inherit_errexit

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export PG_CONFIG=${PG_CONFIG:-pg_config}

# The options of a calling make are not meant for the builds started here.
unset MAKEFLAGS MFLAGS MAKELEVEL

say() {
	printf '== %s\n' "$*" >&2
}

die() {
	printf '%s: %s\n' "${0##*/}" "$*" >&2
	exit 1
}

have() {
	command -v "$1" >/dev/null
}

pg_major() {
	"$PG_CONFIG" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/'
}

# Starts the calling script again inside scripts/sandbox, unless it is there.
enter_sandbox() {
	[[ -n ${MORPHREG_SANDBOX:-} ]] || exec "$ROOT/scripts/sandbox" "scripts/${0##*/}" "$@"
}

# show_tail LINES FILE...
show_tail() {
	local file
	for file in "${@:2}"; do
		[[ -s $file ]] || continue
		say "end of ${file#"${MORPHREG_RESULTS:-}"/}"
		tail -n "$1" "$file" | cut -c 1-400 >&2
	done
}
