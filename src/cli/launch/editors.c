#include "cli/launch/editors.h"

#include <stdio.h>

#include "base/json.h"

static void print_cline(const qw_target *t) {
    printf("In Cline's settings, under API Configuration, enter:\n\n"
           "  API Provider         OpenAI Compatible\n"
           "  Base URL             %s/v1\n"
           "  API Key              %s\n"
           "  Model ID             %s\n"
           "  Context Window Size  %zu\n"
           "  Max Output Tokens    %zu\n"
           "  Supports Images      %s\n\n"
           "The last three are under Model Configuration. To install Cline in VS Code:\n\n"
           "  code --install-extension saoudrizwan.claude-dev\n",
           t->url, t->api_key, t->model.name, t->model.context, qw_reply_tokens(t->model),
           t->model.has_vision ? "yes" : "no");
}

/* A JSON string is also one in YAML. With its provider for Ollama, Continue sends the prefix and
 * the suffix, and needs no template for the model. */
static void put_continue_model(qw_buf *out, const qw_target *t, bool completes) {
    const char *name = completes ? t->small.name : t->model.name;
    qw_buf_printf(out, "  - name: \"%s%s\"\n    provider: %s\n    model: \"%s\"\n", name,
                  completes ? " (autocomplete)" : "", completes ? "ollama" : "openai", name);
    qw_buf_puts(out, "    apiBase: \"");
    qw_json_escape(out, qw_str_of(t->url));
    qw_buf_printf(out, "%s\"\n    apiKey: ", completes ? "" : "/v1");
    qw_json_quote(out, qw_str_of(t->api_key));
    qw_buf_printf(out, "\n    roles: [%s]\n", completes ? "autocomplete" : "chat, edit, apply");
}

static void print_continue(const qw_target *t) {
    qw_buf out = {0};
    qw_buf_puts(&out,
                "# Save this as ~/.continue/config.yaml, or add its models to yours.\n"
                "# To install Continue in VS Code: code --install-extension Continue.continue\n"
                "name: qwarm\nversion: 1.0.0\nschema: v1\nmodels:\n");
    put_continue_model(&out, t, false);
    qw_buf_printf(&out,
                  "    capabilities: [tool_use%s]\n"
                  "    defaultCompletionOptions: {contextLength: %zu, maxTokens: %zu}\n",
                  t->model.has_vision ? ", image_input" : "", t->model.context,
                  qw_reply_tokens(t->model));
    put_continue_model(&out, t, true);
    fputs(out.data, stdout);
    qw_buf_free(&out);
}

void qw_print_editor_settings(size_t editor, const qw_target *target) {
    static void (*const PRINT[])(const qw_target *) = {print_cline, print_continue};
    PRINT[editor](target);
}
