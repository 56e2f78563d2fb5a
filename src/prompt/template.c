#include "prompt/template.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/utf8.h"
#include "formats/file_names.h"
#include "prompt/jinja_text.h"

/* qwarm's own tool instructions, for a model that has none. */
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

/* The tool instructions that Qwen3.5 and later were trained on. They are the publisher's text, so
 * qwarm holds only what it needs to recognise them in a template. */
typedef struct {
    const char *start;
    size_t size;
    const char *sha256; /* Its first digits. */
} fingerprint;

static const fingerprint TRAINED_BEFORE = {"# Tools", 54, "218210cc54a5"};
static const fingerprint TRAINED_AFTER = {"\n\n", 817, "c618bf70de03"};

/* Empty if `text` does not hold it. */
static qw_str find_fingerprint(qw_str text, const fingerprint *wanted) {
    for (size_t at = 0; at + wanted->size <= text.size; at++) {
        qw_str window = qw_str_slice(text, at, at + wanted->size);
        if (!qw_str_starts(window, wanted->start)) continue;
        qw_hex hash = qw_digest_hex(qw_sha256(window.data, window.size));
        if (qw_str_starts(qw_str_of(hash.text), wanted->sha256)) return window;
    }
    return QW_STR("");
}

/* From the first `start` through the next `end`. Empty if either is missing. */
static qw_str find_span(qw_str text, qw_str start, qw_str end) {
    text = qw_str_from(text, qw_min(qw_str_find(text, start), text.size));
    size_t at = qw_str_find(text, end);
    return at == QW_NOWHERE ? QW_STR("") : qw_str_slice(text, 0, at + end.size);
}

/* The first piece that holds `marker`, or the empty string. */
static qw_str find_piece(const qw_strings *pieces, const char *marker) {
    for (size_t i = 0; i < pieces->count; i++)
        if (strstr(pieces->items[i], marker)) return qw_str_of(pieces->items[i]);
    return QW_STR("");
}

/* An edited template often splits one sentence over several pieces. */
static qw_buf join(const qw_strings *pieces) {
    qw_buf text = {0};
    for (size_t i = 0; i < pieces->count; i++) qw_buf_puts(&text, pieces->items[i]);
    return text;
}

static void set_text(char **field, qw_str text, const char *suffix) {
    free(*field);
    *field = qw_format("%.*s%s", (int)text.size, text.data, suffix);
}

static bool take_trained_instructions(qw_template *t, qw_str text) {
    qw_str before = find_fingerprint(text, &TRAINED_BEFORE);
    qw_str after = find_fingerprint(text, &TRAINED_AFTER);
    if (before.size > 0) set_text(&t->tools_before, before, "<tools>");
    if (after.size > 0) set_text(&t->tools_after, after, "");
    return before.size > 0 && after.size > 0;
}

/* Reworded instructions are still nearer to the trained ones than ours are. */
static void take_reworded_instructions(qw_template *t, const qw_strings *pieces, qw_str text) {
    qw_str before = find_span(text, QW_STR("# Tools"), QW_STR("<tools>"));
    qw_str after = find_span(text, QW_STR("\n</tools>"), QW_STR("</IMPORTANT>"));
    after = after.size > 0 ? qw_str_from(after, strlen("\n</tools>"))
                           : find_piece(pieces, "</function>\n</tool_call>\n\n");
    if (!qw_str_has(after, "<function=")) return;
    if (before.size > 0) set_text(&t->tools_before, before, "");
    set_text(&t->tools_after, after, "");
}

/* The sample call ends them. */
static void take_qwen4_instructions(qw_template *t, qw_str text) {
    qw_str before = find_span(text, QW_STR("# Tools"), QW_STR("<tools>\n"));
    if (before.size == 0) return;
    qw_str rest = qw_str_from(text, (size_t)(before.data - text.data) + before.size);
    qw_str after = find_span(rest, QW_STR("</tools>"), QW_STR("</tool_call>"));
    if (!qw_str_has(after, "<function=")) return;
    set_text(&t->tools_before, qw_str_slice(before, 0, before.size - 1), "");
    set_text(&t->tools_after, qw_str_from(after, strlen("</tools>")), "");
}

static qw_str find_default_system(const qw_strings *pieces) {
    const qw_str open = QW_STR("<|im_start|>system\n");
    const qw_str close = QW_STR("<|im_end|>");
    qw_str turn = find_span(find_piece(pieces, open.data), open, close);
    return turn.size > 0 ? qw_str_slice(turn, open.size, turn.size - close.size) : turn;
}

static void read_qwen3_prose(qw_template *t, const qw_strings *pieces, qw_str text, bool qwen) {
    take_reworded_instructions(t, pieces, text);
    t->lacks_tool_instructions = !take_trained_instructions(t, text) && qwen;
    set_text(&t->default_system, find_default_system(pieces), "");
    set_text(&t->effort[QW_EFFORT_XHIGH], find_piece(pieces, "is set to xhigh"), "");
    set_text(&t->effort[QW_EFFORT_HIGH], find_piece(pieces, "is set to xhigh"), "");
    set_text(&t->effort[QW_EFFORT_MEDIUM], QW_STR(""), "");
    set_text(&t->effort[QW_EFFORT_LOW], find_piece(pieces, "is set to low"), "");
}

static void read_qwen4_prose(qw_template *t, qw_str text) {
    take_qwen4_instructions(t, text);
    t->default_system = qw_strdup("");
    t->effort[QW_EFFORT_XHIGH] = qw_strdup(QW_EFFORT_LEAD_IN "xhigh.");
    t->effort[QW_EFFORT_HIGH] = qw_strdup(QW_EFFORT_LEAD_IN "high.");
    t->effort[QW_EFFORT_MEDIUM] = qw_strdup(QW_EFFORT_LEAD_IN "high.");
    t->effort[QW_EFFORT_LOW] = qw_strdup(QW_EFFORT_LEAD_IN "low.");
}

static void read_prose(qw_template *t, qw_str source, bool qwen) {
    qw_strings pieces = qw_jinja_text(source);
    qw_buf text = join(&pieces);
    t->tools_before = qw_strdup(TOOLS_BEFORE);
    t->tools_after = qw_strdup(TOOLS_AFTER);
    if (t->is_qwen4)
        read_qwen4_prose(t, qw_buf_str(&text));
    else
        read_qwen3_prose(t, &pieces, qw_buf_str(&text), qwen);
    qw_buf_free(&text);
    qw_strings_free(&pieces);
}

static qw_template recognise_qwen3(qw_str source, bool qwen) {
    qw_template t = {0};
    t.thinks = source.size > 0 ? qw_str_has(source, "<think>") : qwen;
    t.has_effort = qw_str_has(source, "reasoning_effort");
    t.thinks_by_default =
        t.thinks && !qw_str_has(source, "enable_thinking is defined and enable_thinking is true");
    t.json_scalars = t.can_preserve = qw_str_has(source, "preserve_thinking");
    t.preserves_by_default = qw_str_has(source, "preserve_thinking is undefined");
    t.knows_tools = qwen || qw_str_has(source, "<function=");
    t.name = !t.thinks        ? "ChatML"
             : t.has_effort   ? "Qwen3.8"
             : t.can_preserve ? "Qwen3.6"
                              : "Qwen3.5";
    return t;
}

static qw_template recognise(qw_str source, bool qwen) {
    static const qw_template QWEN4 = {.name = "Qwen4",
                                      .thinks = true,
                                      .thinks_by_default = true,
                                      .can_preserve = true,
                                      .preserves_by_default = true,
                                      .json_scalars = true,
                                      .has_effort = true,
                                      .is_qwen4 = true,
                                      .knows_tools = true};
    bool is_qwen4 = qw_str_has(source, QW_EFFORT_LEAD_IN) && !qw_str_has(source, "<tool_response>");
    qw_template t = is_qwen4 ? QWEN4 : recognise_qwen3(source, qwen);
    read_prose(&t, source, qwen);
    return t;
}

static qw_status read_file(const char *dir, const char *name, qw_buf *out, qw_error *err) {
    char *path = qw_format("%s/%s", dir, name);
    qw_status st = qw_file_read(path, QW_MIB, out, err);
    if (st == QW_OK && qw_utf8_valid_prefix(qw_buf_str(out)) < out->size)
        st = QW_FAIL(err, QW_INVALID, "%s is not UTF-8", path);
    free(path);
    return st;
}

/* Leaves `out` empty if the model has no template. */
static qw_status read_source(const char *dir, qw_buf *out, qw_error *err) {
    qw_status st = read_file(dir, "chat_template.jinja", out, err);
    if (st != QW_NOT_FOUND) return st;
    qw_json *config = NULL;
    st = qw_json_load(dir, "tokenizer_config.json", &config, err);
    const qw_json *named = qw_json_get(config, "chat_template");
    qw_buf_append(out, qw_json_text(named));
    for (size_t i = 0; i < qw_json_length(named) && out->size == 0; i++)
        if (qw_str_is(qw_json_get_text(qw_json_at(named, i), "name"), "default"))
            qw_buf_append(out, qw_json_get_text(qw_json_at(named, i), "template"));
    qw_json_free(config);
    if (out->size == 0 && (st == QW_OK || st == QW_NOT_FOUND))
        st = read_file(dir, QW_COMPAT_FOLDER "/chat_template.jinja", out, err);
    return st == QW_NOT_FOUND ? QW_OK : st;
}

/* Removes what does not change a template: a BOM, carriage returns and final white space. */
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
    out->lacks_tool_instructions = false;
    if (!dir) return QW_OK;
    qw_buf raw = {0};
    qw_status st = read_source(dir, &raw, err);
    if (st == QW_OK) st = qw_template_parse(qw_buf_str(&raw), qwen, out, err);
    qw_buf_free(&raw);
    return st;
}

bool qw_template_take_tool_instructions(qw_template *t, qw_str other_template) {
    qw_buf source =
        normalize(qw_str_slice(other_template, 0, qw_utf8_valid_prefix(other_template)));
    qw_strings pieces = qw_jinja_text(qw_buf_str(&source));
    qw_buf text = join(&pieces);
    bool found = take_trained_instructions(t, qw_buf_str(&text));
    if (found) t->lacks_tool_instructions = false;
    qw_buf_free(&text);
    qw_strings_free(&pieces);
    qw_buf_free(&source);
    return found;
}

void qw_template_free(qw_template *t) {
    free(t->default_system);
    free(t->tools_before);
    free(t->tools_after);
    for (size_t i = 0; i < QW_COUNT(t->effort); i++) free(t->effort[i]);
    *t = (qw_template){0};
}
