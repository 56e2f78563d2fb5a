#include "cli/commands.h"

const qw_command *qw_command_find(qw_commands commands, char **argv, char ***rest) {
    if (!argv[0]) return NULL;
    *rest = argv + 1;
    for (qw_commands c = commands; *c; c++)
        if (!(*c)->variant && strcmp((*c)->name, argv[0]) == 0) return *c;
    for (char **word = argv + 1; *word; word++) {
        for (qw_commands c = commands; *c; c++) {
            if (!(*c)->variant || strcmp((*c)->name, argv[0]) != 0 ||
                strcmp((*c)->variant, *word) != 0)
                continue;
            memmove(argv + 2, argv + 1, (size_t)(word - argv - 1) * sizeof *argv);
            *rest = argv + 2;
            return *c;
        }
    }
    return NULL;
}
