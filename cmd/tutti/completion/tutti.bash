# Completion of tutti for bash.
# shellcheck shell=bash
_tutti() {
	local words answer
	# Bash cuts COMP_WORDS at = and : too, which would make several arguments of --hosts=a:4.
	read -ra words <<<"${COMP_LINE:0:COMP_POINT}."
	mapfile -t answer < <("${words[0]/#\~/$HOME}" complete -- "${words[@]:1:${#words[@]}-2}" "${words[-1]%.}" 2>/dev/null)
	case ${answer[0]:-} in
	words) COMPREPLY=("${answer[@]:1}") && COMPREPLY=("${COMPREPLY[@]%%$'\t'*}") ;;
	programs) compopt -o filenames && mapfile -t COMPREPLY < <(compgen -c -- "$2") ;;
	*) compopt -o default ;;
	esac
}
complete -F _tutti tutti
