# shellcheck shell=bash
# Bash completion for gradpipe: commands, their flags, shipped manifests and keys, as the programs describe them.

# A line for each key: its name, a tab, and what it expects.
_gradpipe_keys() {
    local program stage
    for program in "$1" "$1"-*; do
        stage=${program##*/}
        "$program" --describe 2>/dev/null | grep -o '"name":"[a-z_.]*","type":"[a-z]*","expects":"[^"]*' |
            sed -E -e 's/"name":"([^"]*)".*"/\1\t/' -e "/^[a-z_]*\\./! s/^/${stage##*-}./"
    done
}

_gradpipe() {
    local gradpipe word=${COMP_WORDS[COMP_CWORD]} command=${COMP_WORDS[1]} key='' words=''
    gradpipe=$(command -v -- "${1/#\~/$HOME}") && gradpipe=$(realpath -- "$gradpipe") || return
    # Bash makes a word of the equals sign.
    if [[ $word == = ]]; then
        key=${COMP_WORDS[COMP_CWORD - 1]} word=''
    elif [[ ${COMP_WORDS[COMP_CWORD - 1]} == = ]]; then
        key=${COMP_WORDS[COMP_CWORD - 2]}
    fi
    if ((COMP_CWORD == 1)); then
        words="--help --version $("$gradpipe" --help | sed -n 's/^  \([a-z]*\) .*/\1/p')"
    elif [[ $key ]]; then
        words=$(_gradpipe_keys "$gradpipe" | awk -F'\t' -v key="$key" '$1 == key { print $2; exit }' |
            sed -n -e 's/^one of //p' -e 's/^true or false$/true false/p' | tr -d ,)
    elif [[ $word == -* ]]; then
        words="--help $("$gradpipe" "$command" --help 2>/dev/null | sed -n 's/^  \(--[a-z_-]*\).*/\1/p')"
    elif ((COMP_CWORD == 2)) && [[ $command =~ ^(run|check|data|new)$ ]]; then
        words=$(basename -a -s .pipe "${gradpipe%/*}"/../share/gradpipe/pipelines/*.pipe)
        compopt -o filenames 2>/dev/null
    elif ((COMP_CWORD == 2)) && [[ $command == conform ]]; then
        words='loader filter averager checkpointer logger trainer'
    elif ((COMP_CWORD == 3)) && [[ $command == ctl ]]; then
        words='save eval pause continue stop finish swap add'
    elif ((COMP_CWORD > 2)) && [[ $command =~ ^(run|check|data|eval|conform)$ ]]; then
        words=$(_gradpipe_keys "$gradpipe" | sed 's/\t.*/=/' | sort -u)
        compopt -o nospace 2>/dev/null
    fi
    mapfile -t COMPREPLY < <(
        compgen -W "$words" -- "$word"
        if ((COMP_CWORD == 2)) && [[ $command =~ ^(run|check|data)$ ]]; then
            compgen -f -X '!*.pipe' -- "$word"
            compgen -d -- "$word"
        fi
    )
}

complete -o default -F _gradpipe gradpipe
