/* Ollama's routes that describe the server and its models. */
#include <stdio.h>
#include <stdlib.h>

#include "api/protocols/handlers.h"
#include "base/clock.h"

/* Clients choose features by this, so it is the Ollama release whose API is served. */
#define OLLAMA_VERSION "0.13.0"
/* Ollama gives a distant time for a model that stays loaded. */
#define NEVER "2200-01-01T00:00:00Z"

/* The model's architecture, as GGUF names it. */
static const char *family_of(const qw_shape *shape) {
    if (shape->family == QW_FAMILY_LLAMA) return "llama";
    if (shape->stream_rank) return "qwen4exp";
    return shape->experts ? "qwen35moe" : "qwen35";
}

static void put_details(qw_buf *out, const qw_runtime *runtime) {
    const char *family = family_of(&runtime->files.shape);
    double millions = (double)runtime->memory.parameters / 1e6;
    char size[32];
    snprintf(size, sizeof size, "%.1f%c", millions < 1000 ? millions : millions / 1000,
             millions < 1000 ? 'M' : 'B');
    size_t bits = 8 * runtime->memory.weight_bytes / runtime->memory.parameters; /* On average. */
    char level[32];
    snprintf(level, sizeof level, "%c%zu", bits < 16 ? 'Q' : 'F', bits);
    qw_json_begin_object(out, "details");
    qw_json_put_string(out, "parent_model", "");
    qw_json_put_string(out, "format", runtime->files.is_gguf ? "gguf" : "safetensors");
    qw_json_put_string(out, "family", family);
    qw_json_begin_array(out, "families");
    qw_json_put_string(out, NULL, family);
    qw_json_end_array(out);
    qw_json_put_string(out, "parameter_size", size);
    qw_json_put_string(out, "quantization_level", level);
    qw_json_end_object(out);
}

static void put_capabilities(qw_buf *out, const qw_runtime *runtime) {
    qw_json_begin_array(out, "capabilities");
    qw_json_put_string(out, NULL, "completion");
    if (runtime->template->knows_tools) qw_json_put_string(out, NULL, "tools");
    if (runtime->template->thinks) qw_json_put_string(out, NULL, "thinking");
    if (qw_fim_is_supported(runtime->tokenizer)) qw_json_put_string(out, NULL, "insert");
    if (!qw_vision_blindness(runtime->vision)) qw_json_put_string(out, NULL, "vision");
    qw_json_end_array(out);
}

/* Leaves the model's object open. */
static void begin_listed_model(qw_buf *out, const qw_runtime *runtime) {
    qw_json_begin_object(out, NULL);
    qw_json_put_string(out, "name", runtime->model_name);
    qw_json_put_string(out, "model", runtime->model_name);
    qw_json_put_string(out, "digest", qw_digest_hex(runtime->namespace_id).text);
    put_details(out, runtime);
}

qw_status qw_route_ollama_tags(qw_http_call *call, qw_error *err) {
    qw_buf *out = &call->out;
    qw_json_begin_object(out, NULL);
    qw_json_begin_array(out, "models");
    for (size_t i = 0; i < call->models->count; i++) {
        const qw_runtime *runtime = &call->models->items[i];
        begin_listed_model(out, runtime);
        qw_json_put_time(out, "modified_at", runtime->loaded_at * QW_NS_PER_SECOND);
        qw_json_put_size(out, "size", runtime->memory.weight_bytes);
        put_capabilities(out, runtime);
        qw_json_end_object(out);
    }
    qw_json_end_array(out);
    qw_json_end_object(out);
    return QW_OK;
}

qw_status qw_route_ollama_ps(qw_http_call *call, qw_error *err) {
    qw_buf *out = &call->out;
    qw_json_begin_object(out, NULL);
    qw_json_begin_array(out, "models");
    for (size_t i = 0; i < call->models->count; i++) {
        const qw_runtime *runtime = &call->models->items[i];
        if (!qw_engine_get_load(runtime->engine).loaded) continue;
        begin_listed_model(out, runtime);
        qw_json_put_string(out, "expires_at", NEVER);
        qw_json_put_size(out, "size", runtime->memory.gpu_bytes + runtime->memory.host_bytes);
        qw_json_put_size(out, "size_vram", runtime->memory.gpu_bytes);
        qw_json_put_size(out, "context_length", qw_chat_context(runtime->chat));
        qw_json_end_object(out);
    }
    qw_json_end_array(out);
    qw_json_end_object(out);
    return QW_OK;
}

/* The keys are GGUF's. The context is the one that is served, since clients fill it. */
static void put_model_info(qw_buf *out, const qw_runtime *runtime) {
    const qw_shape *shape = &runtime->files.shape;
    const struct {
        const char *key;
        size_t value;
    } sizes[] = {{"context_length", qw_chat_context(runtime->chat)},
                 {"block_count", shape->layers},
                 {"embedding_length", shape->hidden},
                 {"attention.head_count", shape->heads},
                 {"attention.head_count_kv", shape->kv_heads},
                 {"expert_count", shape->experts},
                 {"expert_used_count", shape->active_experts}};
    qw_json_begin_object(out, "model_info");
    qw_json_put_string(out, "general.architecture", family_of(shape));
    qw_json_put_string(out, "general.basename", runtime->model_name);
    qw_json_put_size(out, "general.parameter_count", runtime->memory.parameters);
    for (size_t i = 0; i < QW_COUNT(sizes); i++) {
        char key[64];
        snprintf(key, sizeof key, "%s.%s", family_of(shape), sizes[i].key);
        if (sizes[i].value > 0) qw_json_put_size(out, key, sizes[i].value);
    }
    qw_json_end_object(out);
}

/* qwarm renders prompts itself. This outline is for clients that search a template for the
 * variables of the features that they may use, as Continue does for .Suffix. */
static void put_template(qw_buf *out, const qw_runtime *runtime) {
    bool fills = qw_fim_is_supported(runtime->tokenizer);
    char *text = qw_format(
        "%s%s{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
        "<|im_start|>assistant\n%s",
        fills ? "{{ if .Suffix }}<|fim_prefix|>{{ .Prompt }}<|fim_suffix|>{{ .Suffix }}"
                "<|fim_middle|>{{ else }}"
              : "",
        runtime->template->knows_tools ? "{{ .Tools }}" : "", fills ? "{{ end }}" : "");
    qw_json_put_string(out, "template", text);
    free(text);
}

qw_status qw_route_ollama_show(qw_http_call *call, qw_error *err) {
    qw_str name = qw_json_get_text(call->body, "name"); /* The older spelling of `model`. */
    const qw_runtime *runtime =
        name.size > 0 ? qw_model_set_choose(call->models, name) : call->runtime;
    qw_buf *out = &call->out;
    char parameters[48];
    snprintf(parameters, sizeof parameters, "num_ctx %zu", qw_chat_context(runtime->chat));
    qw_json_begin_object(out, NULL);
    qw_json_put_string(out, "modelfile", "");
    qw_json_put_string(out, "parameters", parameters);
    put_template(out, runtime);
    put_details(out, runtime);
    put_model_info(out, runtime);
    put_capabilities(out, runtime);
    qw_json_put_time(out, "modified_at", runtime->loaded_at * QW_NS_PER_SECOND);
    qw_json_end_object(out);
    return QW_OK;
}

qw_status qw_route_ollama_version(qw_http_call *call, qw_error *err) {
    qw_json_begin_object(&call->out, NULL);
    qw_json_put_string(&call->out, "version", OLLAMA_VERSION);
    qw_json_put_string(&call->out, "qwarm_version", QW_VERSION);
    qw_json_end_object(&call->out);
    return QW_OK;
}
