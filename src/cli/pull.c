#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/progress.h"
#include "model/hub.h"

static const char USAGE[] =
    "Usage: qwarm pull OWNER/NAME[:QUANT]\n"
    "\n"
    "Downloads a model's newest revision into the Hugging Face cache, and prints its folder.\n"
    "QUANT, such as Q4_K_M, picks one model of a GGUF repository; then the file is printed.\n"
    "An interrupted download goes on where it stopped.\n";

qw_status qw_command_pull(char **argv, qw_error *err) {
    qw_names arguments = {0};
    qw_meter meter = {0};
    char *dir = NULL;
    qw_status st =
        qw_flags_parse(&(qw_command_line){USAGE, &(qw_flag_group){0}, 1}, argv, &arguments, err);
    if (st == QW_OK && (arguments.count == 0 || !qw_hub_is_name(arguments.items[0])))
        st = QW_FAIL(err, QW_INVALID, "pull needs a hub name, such as Qwen/Qwen3.5-0.8B");
    if (st == QW_OK)
        st = qw_hub_fetch(arguments.items[0], true, qw_meter_progress(&meter), &dir, err);
    qw_meter_clear(&meter);
    if (st == QW_OK) puts(dir);
    free(dir);
    free((void *)arguments.items);
    return st;
}
