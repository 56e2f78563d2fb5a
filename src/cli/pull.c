/* qwarm pull */
#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/progress.h"
#include "hub/hub.h"

static qw_status run(const qw_options *options, const qw_names *arguments, qw_error *err) {
    if (arguments->count == 0)
        return QW_FAIL(err, QW_INVALID, "pull needs a hub name, such as Qwen/Qwen3.5-0.8B");
    qw_hub_name name;
    qw_meter meter = {0};
    char *dir = NULL;
    qw_status st = qw_hub_name_parse(arguments->items[0], &name, err);
    if (st == QW_OK) st = qw_hub_fetch(&name, true, qw_meter_progress(&meter), &dir, err);
    qw_meter_clear(&meter);
    if (st == QW_OK) puts(dir);
    free(dir);
    qw_hub_name_free(&name);
    return st;
}

const qw_command QW_PULL = {
    .name = "pull",
    .arguments = "MODEL",
    .max_arguments = 1,
    .summary = "download a model, or update it",
    .about =
        "Downloads the newest revision of OWNER/NAME into the Hugging Face cache, and prints\n"
        "its folder. OWNER/NAME:QUANT picks one model of a GGUF repository, and prints its file.\n"
        "The URL of a model's page, folder or file works too. An interrupted download resumes.",
    .examples = "qwarm pull Qwen/Qwen3.5-4B\nqwarm pull OWNER/NAME:Q4_K_M\n"
                "qwarm pull https://huggingface.co/OWNER/NAME/blob/main/FILE.gguf",
    .groups = (const qw_flag_group[]){{0}},
    .run = run,
};
