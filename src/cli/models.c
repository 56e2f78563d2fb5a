/* qwarm models */
#include <stdio.h>

#include "base/units.h"
#include "cli/commands.h"
#include "hub/hub.h"
#include "runtime/known_models.h"

static void print_json(const qw_model_survey *survey) {
    printf("{\"memory_bytes\":%zu,\"gpu_memory\":%s,\"best\":\"%s\",\"models\":[",
           survey->room.bytes, survey->room.dedicated ? "true" : "false", survey->best->name);
    for (size_t i = 0; i < QW_KNOWN_MODEL_COUNT; i++) {
        const char *name = QW_KNOWN_MODELS[i].name;
        const qw_fit *fit = &survey->fits[i];
        printf("%s{\"name\":\"%s\",\"quantize\":\"%s\",\"weight_bytes\":%zu,\"fits\":%s,"
               "\"context\":%zu,\"downloaded\":%s}",
               i ? "," : "", name, qw_quantize_name(fit->quantize), fit->weight_bytes,
               fit->context ? "true" : "false", fit->context, qw_hub_has(name) ? "true" : "false");
    }
    puts("]}");
}

static void print_table(const qw_model_survey *survey) {
    printf("%-38s %10s %9s %13s  %s\n", "MODEL", "WEIGHTS", "QUANTIZE", "CONTEXT", "DOWNLOADED");
    for (size_t i = 0; i < QW_KNOWN_MODEL_COUNT; i++) {
        const char *name = QW_KNOWN_MODELS[i].name;
        const qw_fit *fit = &survey->fits[i];
        char context[24] = "does not fit";
        if (fit->context) snprintf(context, sizeof context, "%zu", fit->context);
        printf("%-38s %10s %9s %13s  %s\n", name, qw_format_bytes(fit->weight_bytes).text,
               fit->quantize == QW_QUANTIZE_NONE ? "as stored" : qw_quantize_name(fit->quantize),
               context, qw_hub_has(name) ? "yes" : "no");
    }
    printf("\nWith %s of %smemory, the best for this machine is:\n  qwarm serve %s\n",
           qw_format_bytes(survey->room.bytes).text, survey->room.dedicated ? "GPU " : "",
           survey->best->name);
}

static qw_status run(const qw_options *options, const qw_names *arguments, qw_error *err) {
    qw_model_survey survey;
    QW_TRY(qw_survey_models(&options->runtime, &survey, err));
    (options->json ? print_json : print_table)(&survey);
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
