# bash completion for qwarm. With nothing to offer, bash completes file names.
_qwarm() {
    # bash breaks its own words at colons, and only replaces what follows the last one.
    local line=${COMP_LINE:0:COMP_POINT} words
    read -ra words <<< "$line"
    [[ $line == *' ' ]] && words+=('')
    local typed=${words[${#words[@]} - 1]} IFS=$'\n'
    # shellcheck disable=SC2207 # macOS's bash has no mapfile.
    COMPREPLY=($("$1" --complete "${words[@]:1}" | cut -f 1))
    COMPREPLY=("${COMPREPLY[@]#"${typed%"$2"}"}")
}
complete -o default -F _qwarm qwarm
