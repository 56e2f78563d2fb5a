function __qwarm_offers
    set -l words (commandline --tokenize --current-process --cut-at-cursor)
    set -l typed (commandline --current-token)
    $words[1] --complete $words[2..] "$typed"
end

complete --command qwarm --condition '__qwarm_offers | string length --quiet' --no-files --arguments '(__qwarm_offers)'
