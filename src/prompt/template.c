#include "prompt/template.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/utf8.h"

/* For models whose template says nothing of tools. */
static const char TOOLS_BEFORE[] = "# Tools\n\nThese functions are available:\n\n<tools>";
static const char TOOLS_AFTER[] =
    "\n\nTo call one, end your reply with a block of this form, with one parameter element per "
    "argument:\n\n<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n"
    "</tool_call>\n\nWrite lists and objects as JSON. If no function is needed, just answer.";

/* The first half of the SHA-256 of each template that the tests compare with Jinja. */
static const char *const KNOWN[] = {
    "a4aee8afcf2e0711942cf848899be660", /* Qwen3.5, 4B and up */
    "273d8e0e683b885071fb17e08d71e5f2", /* Qwen3.5, 0.8B and 2B */
    "e84f32a23fdda27689f868aa4a1a5621", /* Qwen3.6 */
    "c3cf9e34abf4f9e36c2d72165aa9c132", /* Qwen3.8 */
    "872be49dbb638044ad01b60388f48d46", /* SmolLM2 */
};

/* Unescapes the Jinja string whose opening quote is at *at, and moves past it. */
static qw_buf read_literal(qw_str source, size_t *at) {
    qw_buf text = {0};
    char quote = source.data[(*at)++];
    for (; *at < source.size && source.data[*at] != quote; ++*at) {
        char c = source.data[*at];
        if (c == '\\' && *at + 1 < source.size) {
            c = source.data[++*at];
            if (c == 'n') c = '\n';
            if (c == 't') c = '\t';
        }
        qw_buf_putc(&text, c);
    }
    ++*at;
    return text;
}

/* The first string in the template that holds `marker`, or `otherwise`. The caller frees it. */
static char *find_literal(qw_str source, const char *marker, const char *otherwise) {
    for (size_t at = 0; at < source.size;) {
        qw_str rest = qw_str_from(source, at);
        if (qw_str_starts(rest, "{#")) {
            at += qw_min(qw_str_find(rest, QW_STR("#}")), rest.size);
        } else if (*rest.data == '"' || *rest.data == '\'') {
            qw_buf text = read_literal(source, &at);
            if (qw_str_has(qw_buf_str(&text), marker)) return text.data;
            qw_buf_free(&text);
        } else {
            at++;
        }
    }
    return qw_strdup(otherwise);
}

static char *find_default_system(qw_str source) {
    char *literal = find_literal(source, "<|im_start|>system\n", "");
    const char *text = strchr(literal, '\n');
    const char *end = text ? strstr(text, "<|im_end|>") : NULL;
    char *found = end ? qw_format("%.*s", (int)(end - text - 1), text + 1) : qw_strdup("");
    free(literal);
    return found;
}

static qw_template recognise(qw_str source, bool qwen) {
    qw_template t = {0};
    t.thinks = source.size > 0 ? qw_str_has(source, "<think>") : qwen;
    t.has_effort = qw_str_has(source, "reasoning_effort");
    t.thinks_by_default =
        t.thinks && !qw_str_has(source, "enable_thinking is defined and enable_thinking is true");
    t.json_scalars = t.can_preserve = qw_str_has(source, "preserve_thinking");
    t.preserves_by_default = qw_str_has(source, "preserve_thinking is undefined");
    t.knows_tools = source.size == 0 || qw_str_has(source, "<function=");
    t.name = !t.thinks        ? "ChatML"
             : t.has_effort   ? "Qwen3.8"
             : t.can_preserve ? "Qwen3.6"
                              : "Qwen3.5";
    t.default_system = find_default_system(source);
    t.tools_before = find_literal(t.knows_tools ? source : QW_STR(""), "<tools>", TOOLS_BEFORE);
    t.tools_after = find_literal(source, "</function>\n</tool_call>\n\n", TOOLS_AFTER);
    t.effort[QW_EFFORT_HIGH] = find_literal(source, "is set to xhigh", "");
    t.effort[QW_EFFORT_MEDIUM] = qw_strdup("");
    t.effort[QW_EFFORT_LOW] = find_literal(source, "is set to low", "");
    return t;
}

/* Leaves `out` empty if the model has no template. */
static qw_status read_source(const char *dir, qw_buf *out, qw_error *err) {
    char *path = qw_format("%s/chat_template.jinja", dir);
    qw_status st = qw_file_read(path, QW_MIB, out, err);
    if (st == QW_OK && qw_utf8_valid_prefix(qw_buf_str(out)) < out->size)
        st = QW_FAIL(err, QW_INVALID, "%s is not UTF-8", path);
    free(path);
    if (st != QW_NOT_FOUND) return st;
    qw_json *config = NULL;
    st = qw_json_load(dir, "tokenizer_config.json", &config, err);
    const qw_json *named = qw_json_get(config, "chat_template");
    qw_buf_append(out, qw_json_text(named));
    for (size_t i = 0; i < qw_json_length(named) && out->size == 0; i++)
        if (qw_str_is(qw_json_get_text(qw_json_at(named, i), "name"), "default"))
            qw_buf_append(out, qw_json_get_text(qw_json_at(named, i), "template"));
    qw_json_free(config);
    return st == QW_NOT_FOUND ? QW_OK : st;
}

/* Without what Jinja ignores: carriage returns, and a final newline. */
static qw_buf normalize(qw_str source) {
    qw_buf out = {0};
    source = qw_utf8_trim_end(qw_utf8_skip_bom(source));
    for (size_t i = 0; i < source.size; i++)
        if (source.data[i] != '\r') qw_buf_putc(&out, source.data[i]);
    return out;
}

static bool is_known(qw_str source) {
    qw_hex hash = qw_digest_hex(qw_sha256(source.data, source.size));
    for (size_t i = 0; i < QW_COUNT(KNOWN); i++)
        if (strcmp(hash.text, KNOWN[i]) == 0) return true;
    return false;
}

qw_status qw_template_parse(qw_str text, bool qwen, qw_template *out, qw_error *err) {
    *out = (qw_template){0};
    if (text.size > QW_MIB || qw_utf8_valid_prefix(text) < text.size)
        return QW_FAIL(err, QW_INVALID, "the chat template must be UTF-8 of at most 1 MiB");
    qw_buf source = normalize(text);
    *out = recognise(qw_buf_str(&source), qwen);
    if (!is_known(qw_buf_str(&source)))
        qw_warn("%s; using the rules of %s",
                source.size ? "qwarm does not know this model's chat template"
                            : "the model has no chat template",
                out->name);
    qw_buf_free(&source);
    return QW_OK;
}

qw_status qw_template_load(const char *dir, bool qwen, qw_template *out, qw_error *err) {
    *out = dir ? (qw_template){0} : recognise(QW_STR(""), qwen);
    if (!dir) return QW_OK;
    qw_buf raw = {0};
    qw_status st = read_source(dir, &raw, err);
    if (st == QW_OK) st = qw_template_parse(qw_buf_str(&raw), qwen, out, err);
    qw_buf_free(&raw);
    return st;
}

void qw_template_free(qw_template *t) {
    free(t->default_system);
    free(t->tools_before);
    free(t->tools_after);
    for (size_t i = 0; i < QW_COUNT(t->effort); i++) free(t->effort[i]);
    *t = (qw_template){0};
}
