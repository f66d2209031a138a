#!/bin/sh
# Becomes a tutti agent on a host that may have nothing but a shell. The launcher sets $self to its own path,
# $cache to the job's XDG_CACHE_HOME and $protocol to its own number, and sends this on standard input, where its
# answers follow. The braces make the shell read to their end before it runs anything.
# shellcheck disable=SC2154
{
	become() { "$1" agent --speaks "$protocol" </dev/null >/dev/null 2>&1 && exec "$1" agent; }
	become "$self"
	become tutti

	printf '\ntutti-platform %s\n' "$(uname -sm)"
	read -r sum size || exit
	dir=${cache:-${XDG_CACHE_HOME:-$HOME/.cache}}/tutti/programs/$sum
	touch -c "$dir"
	become "$dir/tutti"

	no_room() {
		echo "tutti cannot be copied to $dir; install it, or name a writable folder with -x XDG_CACHE_HOME=FOLDER" >&2
		exit 1
	}
	(umask 077 && mkdir -p "$dir") || no_room
	part=$(mktemp "$dir/.part-XXXXXX") || no_room
	trap 'rm -f "$part"' EXIT
	trap exit HUP PIPE TERM
	echo tutti-send
	head -c "$size" >"$part" || no_room
	[ "$(wc -c <"$part")" -eq "$size" ] && chmod 700 "$part" || exit
	# A host that shares this folder may run its own copy by now, which NFS would take from under it if it were replaced.
	ln "$part" "$dir/tutti" 2>/dev/null || cmp -s "$part" "$dir/tutti" || mv -f "$part" "$dir/tutti" || exit
	rm -f "$part"
	become "$dir/tutti"
	"$dir/tutti" agent --speaks "$protocol" </dev/null
	echo "tutti was copied to $dir but does not run there; install it, or launch with a build that has -tags tutti_static" >&2
	exit 1
}
