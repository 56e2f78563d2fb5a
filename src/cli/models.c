/* qwarm models */
#include <stdio.h>

#include "base/units.h"
#include "cli/commands.h"
#include "cli/runtime.h"
#include "hub/hub.h"

static void print_json(qw_room room) {
    const qw_known_model *best = qw_best_model(room);
    printf("{\"memory_bytes\":%zu,\"gpu_memory\":%s,\"best\":\"%s\",\"models\":[", room.bytes,
           room.dedicated ? "true" : "false", best->name);
    for (const qw_known_model *m = QW_KNOWN_MODELS; m->name; m++) {
        qw_fit fit = qw_known_model_fit(m, room);
        printf("%s{\"name\":\"%s\",\"weight_bytes\":%zu,\"fits\":%s,\"context\":%zu,"
               "\"downloaded\":%s}",
               m > QW_KNOWN_MODELS ? "," : "", m->name, fit.weight_bytes,
               fit.context ? "true" : "false", fit.context, qw_hub_has(m->name) ? "true" : "false");
    }
    puts("]}");
}

static void print_table(qw_room room) {
    const qw_known_model *best = qw_best_model(room);
    printf("%-38s %10s %13s  %s\n", "MODEL", "WEIGHTS", "CONTEXT", "DOWNLOADED");
    for (const qw_known_model *m = QW_KNOWN_MODELS; m->name; m++) {
        qw_fit fit = qw_known_model_fit(m, room);
        char context[24] = "does not fit";
        if (fit.context) snprintf(context, sizeof context, "%zu", fit.context);
        printf("%-38s %10s %13s  %s\n", m->name, qw_format_bytes(fit.weight_bytes).text, context,
               qw_hub_has(m->name) ? "yes" : "no");
    }
    printf("\nWith %s of %smemory, the best for this machine is:\n  qwarm serve %s\n",
           qw_format_bytes(room.bytes).text, room.dedicated ? "GPU " : "", best->name);
}

static qw_status run(const qw_options *options, const qw_names *arguments, qw_error *err) {
    qw_room room;
    QW_TRY(qw_find_room(options, &room, err));
    (options->json ? print_json : print_table)(room);
    return QW_OK;
}

const qw_command QW_MODELS = {
    .name = "models",
    .arguments = "",
    .summary = "say which models fit this machine",
    .about = "Lists the recommended models: what their weights take in memory, about how many\n"
             "tokens of context would fit beside them, and whether they are downloaded.",
    .examples = "qwarm models\nqwarm models --memory-limit 96G",
    .groups =
        (const qw_flag_group[]){{"Machine", QW_MACHINE_FLAGS}, {"Output", QW_JSON_FLAGS}, {0}},
    .run = run,
};
