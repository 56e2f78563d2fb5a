#include "cli/launch/agents.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/json.h"

/* A cold prompt can take this long, in milliseconds. */
#define PATIENCE "3600000"
#define KEY_VARIABLE "QWARM_API_KEY"

#define SET(launch, ...) QW_PUSH(&(launch)->variables, qw_format(__VA_ARGS__))
#define SAY(launch, ...) QW_PUSH(&(launch)->words, qw_format(__VA_ARGS__))

/* The target in the forms that settings need. */
typedef struct {
    const qw_target *target;
    const char *model;
    const char *api; /* The URL with /v1, quoted as JSON, TOML and JavaScript all read it. */
    size_t context;
    size_t reply_tokens; /* Agents keep this much of the context free. */
} facts;

/* Takes the text. The name follows it, so agents that run side by side do not share a file. */
static const char *keep_file(qw_launch *launch, const char *ending, char *text) {
    char *name = qw_format("qwarm/launch/%.16s%s",
                           qw_digest_hex(qw_sha256(text, strlen(text))).text, ending);
    launch->file_text = text;
    launch->file_path = qw_user_cache_path(name);
    free(name);
    return launch->file_path;
}

static void describe_claude(qw_launch *launch, const facts *f) {
    static const char *const MODELS[] = {"ANTHROPIC_MODEL", "ANTHROPIC_DEFAULT_OPUS_MODEL",
                                         "ANTHROPIC_DEFAULT_SONNET_MODEL",
                                         "ANTHROPIC_DEFAULT_HAIKU_MODEL"};
    static const char *const FIXED[] = {
        "CLAUDE_CODE_ATTRIBUTION_HEADER=0", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1",
        "API_TIMEOUT_MS=" PATIENCE,         "CLAUDE_STREAM_IDLE_TIMEOUT_MS=" PATIENCE,
        "API_FORCE_IDLE_TIMEOUT=0",         "CLAUDE_CODE_USE_BEDROCK=0",
        "CLAUDE_CODE_USE_VERTEX=0",         "CLAUDE_CODE_USE_FOUNDRY=0"};
    SET(launch, "ANTHROPIC_BASE_URL=%s", f->target->url);
    for (size_t i = 0; i < QW_COUNT(MODELS); i++) SET(launch, "%s=%s", MODELS[i], f->model);
    SET(launch, "CLAUDE_CODE_MAX_CONTEXT_TOKENS=%zu", f->context);
    SET(launch, "CLAUDE_CODE_MAX_OUTPUT_TOKENS=%zu", f->reply_tokens);
    for (size_t i = 0; i < QW_COUNT(FIXED); i++) SET(launch, "%s", FIXED[i]);
    /* Variables in the user's settings beat the environment, and those of --settings beat both. */
    qw_buf settings = {0};
    for (size_t i = 0; i < launch->variables.count; i++) {
        const char *variable = launch->variables.items[i];
        int size = (int)strcspn(variable, "=");
        qw_buf_printf(&settings, "%s\"%.*s\":", i ? "," : "{\"env\":{", size, variable);
        qw_json_quote(&settings, qw_str_of(variable + size + 1));
    }
    qw_buf_puts(&settings, "}}");
    SET(launch, "ANTHROPIC_AUTH_TOKEN=%s", f->target->api_key);
    SET(launch, "ANTHROPIC_API_KEY");
    SAY(launch, "claude");
    SAY(launch, "--settings");
    SAY(launch, "%s", keep_file(launch, ".json", settings.data));
    /* Its auto mode expects a safety check on the server. */
    SAY(launch, "--permission-mode=default");
}

static void describe_codex(qw_launch *launch, const facts *f) {
    SET(launch, KEY_VARIABLE "=%s", f->target->api_key);
    SAY(launch, "codex");
    SAY(launch, "--config=model=\"%s\"", f->model);
    SAY(launch, "--config=model_context_window=%zu", f->context);
    SAY(launch, "--config=model_provider=\"qwarm\"");
    SAY(launch,
        "--config=model_providers.qwarm={name=\"qwarm\",base_url=%s,wire_api=\"responses\","
        "env_key=\"" KEY_VARIABLE "\",stream_idle_timeout_ms=" PATIENCE "}",
        f->api);
}

static void describe_opencode(qw_launch *launch, const facts *f) {
    SET(launch, KEY_VARIABLE "=%s", f->target->api_key);
    SET(launch,
        "OPENCODE_CONFIG_CONTENT={\"model\":\"qwarm/%s\",\"small_model\":\"qwarm/%s\","
        "\"provider\":{\"qwarm\":{\"npm\":\"@ai-sdk/openai-compatible\",\"options\":{"
        "\"baseURL\":%s,\"apiKey\":\"{env:" KEY_VARIABLE "}\",\"timeout\":false,"
        "\"headerTimeout\":" PATIENCE ",\"chunkTimeout\":" PATIENCE "},"
        "\"models\":{\"%s\":{\"limit\":{\"context\":%zu,\"output\":%zu}}}}}}",
        f->model, f->model, f->api, f->model, f->context, f->reply_tokens);
    SAY(launch, "opencode");
}

static void describe_pi(qw_launch *launch, const facts *f) {
    char *extension = qw_format(
        "export default (pi) => pi.registerProvider(\"qwarm\", {baseUrl: %s, "
        "api: \"openai-completions\", apiKey: process.env." KEY_VARIABLE ", models: [{id: \"%s\", "
        "name: \"%s\", reasoning: true, input: [\"text\"], contextWindow: %zu, maxTokens: %zu, "
        "cost: {input: 0, output: 0, cacheRead: 0, cacheWrite: 0}}]});",
        f->api, f->model, f->model, f->context, f->reply_tokens);
    SET(launch, KEY_VARIABLE "=%s", f->target->api_key);
    SAY(launch, "pi");
    SAY(launch, "--extension");
    SAY(launch, "%s", keep_file(launch, ".ts", extension));
    SAY(launch, "--model");
    SAY(launch, "qwarm/%s", f->model);
}

/* Its suggestions and its memory extractor would each read the whole conversation again. */
static void describe_qwen(qw_launch *launch, const facts *f) {
    char *defaults = qw_format("{\"model\":{\"generationConfig\":{\"contextWindowSize\":%zu}},"
                               "\"ui\":{\"enableFollowupSuggestions\":false},\"memory\":{"
                               "\"enableManagedAutoMemory\":false,"
                               "\"enableManagedAutoDream\":false,\"enableAutoSkill\":false}}",
                               f->context);
    SET(launch, "OPENAI_BASE_URL=%s/v1", f->target->url);
    SET(launch, "OPENAI_API_KEY=%s", f->target->api_key);
    SET(launch, "OPENAI_MODEL=%s", f->model);
    SET(launch, "QWEN_CODE_SYSTEM_DEFAULTS_PATH=%s", keep_file(launch, ".json", defaults));
    SET(launch, "QWEN_STREAM_IDLE_TIMEOUT_MS=0");
    SET(launch, "QWEN_STREAM_MAX_LIFETIME_MS=0");
    SET(launch, "QWEN_CODE_API_TIMEOUT_MS=0");
    SAY(launch, "qwen");
    SAY(launch, "--auth-type=openai");
    SAY(launch, "--model=%s", f->model);
}

qw_launch qw_launch_of(size_t agent, const qw_target *target) {
    static void (*const DESCRIBE[])(qw_launch *, const facts *) = {
        describe_claude, describe_codex, describe_opencode, describe_pi, describe_qwen};
    enum { MAX_REPLY_TOKENS = 32000 };
    qw_buf api = {0};
    qw_buf_putc(&api, '"');
    qw_json_escape(&api, qw_str_of(target->url));
    qw_buf_puts(&api, "/v1\"");
    qw_launch launch = {0};
    DESCRIBE[agent](&launch, &(facts){target, target->model, api.data, target->context,
                                      qw_min(target->context / 4, MAX_REPLY_TOKENS)});
    qw_buf_free(&api);
    return launch;
}

void qw_launch_free(qw_launch *launch) {
    qw_strings_free(&launch->variables);
    qw_strings_free(&launch->words);
    free(launch->file_path);
    free(launch->file_text);
}
