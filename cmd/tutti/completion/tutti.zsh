#compdef tutti
# Completion of tutti for zsh.
_tutti() {
	local -a answer=("${(@f)$(${~words[1]} complete -- "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)}")
	case $answer[1] in
	words)
		answer=("${(@)answer[2,-1]/$'\t'/:}")
		_describe tutti answer
		;;
	programs) _command_names -e ;;
	*) compset -P '--*='; _files ;;
	esac
}
if [[ $funcstack[1] == _tutti ]]; then _tutti "$@"; else compdef _tutti tutti; fi
