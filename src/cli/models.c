/* qwarm models */
#include <stdio.h>

#include "base/json.h"
#include "base/units.h"
#include "cli/commands.h"
#include "hub/hub.h"
#include "runtime/known_models.h"

static void print_json(const qw_model_survey *survey) {
    qw_buf out = {0};
    qw_json_begin_object(&out, NULL);
    qw_json_put_size(&out, "memory_bytes", survey->room.bytes);
    qw_json_put_bool(&out, "gpu_memory", survey->room.dedicated);
    qw_json_put_string(&out, "best", survey->best->name);
    qw_json_begin_array(&out, "models");
    for (size_t i = 0; i < QW_KNOWN_MODEL_COUNT; i++) {
        const qw_fit *fit = &survey->fits[i];
        qw_json_begin_object(&out, NULL);
        qw_json_put_string(&out, "name", QW_KNOWN_MODELS[i].name);
        qw_json_put_string(&out, "quantize", qw_quantize_name(fit->quantize));
        qw_json_put_size(&out, "weight_bytes", fit->weight_bytes);
        qw_json_put_size(&out, "host_bytes", fit->host_bytes);
        qw_json_put_bool(&out, "fits", fit->context > 0);
        qw_json_put_size(&out, "context", fit->context);
        qw_json_put_bool(&out, "downloaded", qw_hub_has(QW_KNOWN_MODELS[i].name));
        qw_json_end_object(&out);
    }
    qw_json_end_array(&out);
    qw_json_end_object(&out);
    puts(out.data);
    qw_buf_free(&out);
}

static void print_table(const qw_model_survey *survey) {
    printf("%-38s %10s %9s %13s  %s\n", "MODEL", "WEIGHTS", "QUANTIZE", "CONTEXT", "DOWNLOADED");
    for (size_t i = 0; i < QW_KNOWN_MODEL_COUNT; i++) {
        const char *name = QW_KNOWN_MODELS[i].name;
        const qw_fit *fit = &survey->fits[i];
        char context[24] = "does not fit";
        if (fit->context) snprintf(context, sizeof context, "%zu", fit->context);
        printf("%-38s %10s %9s %13s  %s", name, qw_format_bytes(fit->weight_bytes).text,
               fit->quantize == QW_QUANTIZE_NONE ? "as stored" : qw_quantize_name(fit->quantize),
               context, qw_hub_has(name) ? "yes" : "no");
        if (fit->host_bytes && fit->context)
            printf("  (%s in host memory)", qw_format_bytes(fit->host_bytes).text);
        putchar('\n');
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
    .about =
        "Lists the recommended models as 'qwarm serve' would load them: the memory that their\n"
        "weights take, their bits, the context that fits beside them, and whether they are\n"
        "downloaded.",
    .examples = "qwarm models\nqwarm models --memory-limit 96G",
    .groups =
        (const qw_flag_group[]){{"Machine", QW_MACHINE_FLAGS}, {"Output", QW_JSON_FLAGS}, {0}},
    .run = run,
};
