# Completion of tutti for fish.
function __tutti_complete
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    set -l program (string replace -r '^~' $HOME -- $words[1])
    set -l answer ($program complete -- $words[2..-1] "$word" 2>/dev/null)
    switch "$answer[1]"
        case words
            string join -- \n $answer[2..-1]
        case programs
            complete -C "$word"
        case '*'
            complete -C "a-program-without-completions $word"
    end
end
complete -c tutti -f -a '(__tutti_complete)'
