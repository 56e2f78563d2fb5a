# bash completion for qwarm. With nothing to offer, bash completes file names.
_qwarm() {
    local IFS=$'\n'
    # shellcheck disable=SC2207 # macOS's bash has no mapfile.
    COMPREPLY=($("$1" --complete "${COMP_WORDS[@]:1:COMP_CWORD}" | cut -f 1))
}
complete -o default -F _qwarm qwarm
