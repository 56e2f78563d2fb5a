#include "cli/launch/agents.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/json.h"

/* Long enough for a cold prompt on a slow machine. */
#define TIMEOUT_MS "3600000"
#define KEY_VARIABLE "QWARM_API_KEY"

#define ADD_VARIABLE(launch, ...) QW_PUSH(&(launch)->variables, qw_format(__VA_ARGS__))
#define ADD_WORD(launch, ...) QW_PUSH(&(launch)->words, qw_format(__VA_ARGS__))

/* The target in the forms that settings need. */
typedef struct {
    const qw_target *target;
    const char *model;
    const char *api; /* The URL with /v1, as a string literal of JSON, TOML and JavaScript. */
    size_t context;
    size_t reply_tokens;
} endpoint;

/* Takes over `text`. The file is named by its hash, so that agents with different settings can run
 * side by side. */
static const char *add_settings_file(qw_launch *launch, const char *ending, char *text) {
    char *name = qw_format("qwarm/launch/%.16s%s",
                           qw_digest_hex(qw_sha256(text, strlen(text))).text, ending);
    launch->file_text = text;
    launch->file_path = qw_user_cache_path(name);
    free(name);
    return launch->file_path;
}

static void describe_claude(qw_launch *launch, const endpoint *f) {
    static const char *const MODELS[] = {"ANTHROPIC_MODEL", "ANTHROPIC_DEFAULT_OPUS_MODEL",
                                         "ANTHROPIC_DEFAULT_SONNET_MODEL"};
    static const char *const FIXED[] = {
        "CLAUDE_CODE_ATTRIBUTION_HEADER=0", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1",
        "API_TIMEOUT_MS=" TIMEOUT_MS,       "CLAUDE_STREAM_IDLE_TIMEOUT_MS=" TIMEOUT_MS,
        "API_FORCE_IDLE_TIMEOUT=0",         "CLAUDE_CODE_USE_BEDROCK=0",
        "CLAUDE_CODE_USE_VERTEX=0",         "CLAUDE_CODE_USE_FOUNDRY=0"};
    ADD_VARIABLE(launch, "ANTHROPIC_BASE_URL=%s", f->target->url);
    for (size_t i = 0; i < QW_COUNT(MODELS); i++)
        ADD_VARIABLE(launch, "%s=%s", MODELS[i], f->model);
    ADD_VARIABLE(launch, "ANTHROPIC_DEFAULT_HAIKU_MODEL=%s", f->target->small.name);
    ADD_VARIABLE(launch, "CLAUDE_CODE_MAX_CONTEXT_TOKENS=%zu", f->context);
    ADD_VARIABLE(launch, "CLAUDE_CODE_MAX_OUTPUT_TOKENS=%zu", f->reply_tokens);
    for (size_t i = 0; i < QW_COUNT(FIXED); i++) ADD_VARIABLE(launch, "%s", FIXED[i]);
    /* Variables in the user's settings override the environment, and --settings overrides both. */
    qw_buf settings = {0};
    qw_json_begin_object(&settings, NULL);
    qw_json_begin_object(&settings, "env");
    for (size_t i = 0; i < launch->variables.count; i++) {
        const char *variable = launch->variables.items[i];
        size_t size = strcspn(variable, "=");
        qw_json_put_key(&settings, (qw_str){variable, size});
        qw_json_put_string(&settings, NULL, variable + size + 1);
    }
    qw_json_end_object(&settings);
    qw_json_end_object(&settings);
    ADD_VARIABLE(launch, "ANTHROPIC_AUTH_TOKEN=%s", f->target->api_key);
    ADD_VARIABLE(launch, "ANTHROPIC_API_KEY");
    ADD_WORD(launch, "claude");
    ADD_WORD(launch, "--settings");
    ADD_WORD(launch, "%s", add_settings_file(launch, ".json", settings.data));
    /* Claude Code's auto mode expects the server to run a safety check. */
    ADD_WORD(launch, "--permission-mode=default");
}

static void describe_codex(qw_launch *launch, const endpoint *f) {
    ADD_VARIABLE(launch, KEY_VARIABLE "=%s", f->target->api_key);
    ADD_WORD(launch, "codex");
    ADD_WORD(launch, "--config=model=\"%s\"", f->model);
    ADD_WORD(launch, "--config=model_context_window=%zu", f->context);
    ADD_WORD(launch, "--config=model_provider=\"qwarm\"");
    ADD_WORD(launch,
             "--config=model_providers.qwarm={name=\"qwarm\",base_url=%s,wire_api=\"responses\","
             "env_key=\"" KEY_VARIABLE "\",stream_idle_timeout_ms=" TIMEOUT_MS "}",
             f->api);
}

/* opencode and pi drop pictures unless the model lists them. */
static const char *inputs_of(qw_target_model model) {
    return model.has_vision ? "[\"text\",\"image\"]" : "[\"text\"]";
}

/* opencode overrides the sampling of any model with "qwen" in its id, so the id is an alias. Its
 * switch for thinking is a model's variants, and it offers none that turns thinking off. */
static void put_opencode_model(qw_buf *out, qw_target_model model) {
    qw_buf_printf(
        out,
        "%s\"%s\":{\"name\":\"%s\",\"reasoning\":true,\"variants\":{"
        "\"none\":{\"reasoningEffort\":\"none\"},\"high\":{\"reasoningEffort\":\"high\"}},"
        "\"modalities\":{\"input\":%s,\"output\":[\"text\"]},"
        "\"limit\":{\"context\":%zu,\"output\":%zu}}",
        out->size ? "," : "", model.alias, model.name, inputs_of(model), model.context,
        qw_reply_tokens(model));
}

static void describe_opencode(qw_launch *launch, const endpoint *f) {
    const qw_target *t = f->target;
    qw_buf models = {0};
    put_opencode_model(&models, t->model);
    if (strcmp(t->small.alias, t->model.alias) != 0) put_opencode_model(&models, t->small);
    ADD_VARIABLE(launch, KEY_VARIABLE "=%s", t->api_key);
    ADD_VARIABLE(launch,
                 "OPENCODE_CONFIG_CONTENT={\"model\":\"qwarm/%s\",\"small_model\":\"qwarm/%s\","
                 "\"provider\":{\"qwarm\":{\"npm\":\"@ai-sdk/openai-compatible\",\"options\":{"
                 "\"baseURL\":%s,\"apiKey\":\"{env:" KEY_VARIABLE "}\",\"timeout\":false,"
                 "\"headerTimeout\":" TIMEOUT_MS ",\"chunkTimeout\":" TIMEOUT_MS
                 "},\"models\":{%s}}}}",
                 t->model.alias, t->small.alias, f->api, models.data);
    ADD_WORD(launch, "opencode");
    qw_buf_free(&models);
}

/* Without thinkingLevelMap, pi sends nothing when thinking is off, and the model still thinks. */
static void describe_pi(qw_launch *launch, const endpoint *f) {
    char *extension = qw_format(
        "export default (pi) => pi.registerProvider(\"qwarm\", {baseUrl: %s, "
        "api: \"openai-completions\", apiKey: process.env." KEY_VARIABLE ", models: [{id: \"%s\", "
        "name: \"%s\", reasoning: true, thinkingLevelMap: {off: \"none\"}, "
        "input: %s, contextWindow: %zu, maxTokens: %zu, "
        "cost: {input: 0, output: 0, cacheRead: 0, cacheWrite: 0}}]});",
        f->api, f->model, f->model, inputs_of(f->target->model), f->context, f->reply_tokens);
    ADD_VARIABLE(launch, KEY_VARIABLE "=%s", f->target->api_key);
    ADD_WORD(launch, "pi");
    ADD_WORD(launch, "--extension");
    ADD_WORD(launch, "%s", add_settings_file(launch, ".ts", extension));
    ADD_WORD(launch, "--model");
    ADD_WORD(launch, "qwarm/%s", f->model);
}

/* Qwen Code's suggestions and memory extraction would each send the whole conversation again. */
static void describe_qwen(qw_launch *launch, const endpoint *f) {
    char *defaults = qw_format("{\"model\":{\"generationConfig\":{\"contextWindowSize\":%zu}},"
                               "\"ui\":{\"enableFollowupSuggestions\":false},\"memory\":{"
                               "\"enableManagedAutoMemory\":false,"
                               "\"enableManagedAutoDream\":false,\"enableAutoSkill\":false}}",
                               f->context);
    ADD_VARIABLE(launch, "OPENAI_BASE_URL=%s/v1", f->target->url);
    ADD_VARIABLE(launch, "OPENAI_API_KEY=%s", f->target->api_key);
    ADD_VARIABLE(launch, "OPENAI_MODEL=%s", f->model);
    ADD_VARIABLE(launch, "QWEN_CODE_SYSTEM_DEFAULTS_PATH=%s",
                 add_settings_file(launch, ".json", defaults));
    ADD_VARIABLE(launch, "QWEN_STREAM_IDLE_TIMEOUT_MS=0");
    ADD_VARIABLE(launch, "QWEN_STREAM_MAX_LIFETIME_MS=0");
    ADD_VARIABLE(launch, "QWEN_CODE_API_TIMEOUT_MS=0");
    ADD_WORD(launch, "qwen");
    ADD_WORD(launch, "--auth-type=openai");
    ADD_WORD(launch, "--model=%s", f->model);
}

size_t qw_reply_tokens(qw_target_model model) {
    enum { MAX_REPLY_TOKENS = 32000 };
    return qw_min(model.context / 4, MAX_REPLY_TOKENS);
}

qw_launch qw_launch_of(size_t agent, const qw_target *target) {
    static const struct {
        void (*describe)(qw_launch *launch, const endpoint *f);
        const char *package;
    } AGENTS[QW_AGENT_COUNT] = {
        {describe_claude, "@anthropic-ai/claude-code"},
        {describe_codex, "@openai/codex"},
        {describe_opencode, "opencode-ai"},
        {describe_pi, "@earendil-works/pi-coding-agent"},
        {describe_qwen, "@qwen-code/qwen-code"},
    };
    qw_buf api = {0};
    qw_buf_putc(&api, '"');
    qw_json_escape(&api, qw_str_of(target->url));
    qw_buf_puts(&api, "/v1\"");
    qw_launch launch = {.package = AGENTS[agent].package};
    AGENTS[agent].describe(&launch,
                           &(endpoint){target, target->model.name, api.data, target->model.context,
                                       qw_reply_tokens(target->model)});
    qw_buf_free(&api);
    return launch;
}

void qw_launch_free(qw_launch *launch) {
    qw_strings_free(&launch->variables);
    qw_strings_free(&launch->words);
    free(launch->file_path);
    free(launch->file_text);
}
