#include "prompt/render.h"

#include "base/python_json.h"
#include "base/utf8.h"

/* The templates have no field for a failed tool call. */
#define ERROR_LINE "[tool error]\n"

typedef struct {
    const qw_template *template;
    const qw_conversation *conversation;
    qw_prompt *out;
} renderer;

static bool wants_thinking(const qw_template *t, const qw_conversation *c) {
    return t->thinks && !t->thinking_disabled &&
           (c->thinking == QW_UNSET ? t->thinks_by_default : c->thinking == QW_ON);
}

bool qw_render_thinks(const qw_template *t, const qw_conversation *c) {
    return wants_thinking(t, c) && !c->continues_last;
}

const char *qw_render_opening(const qw_template *t, bool thinking) {
    if (t->is_qwen4) return thinking ? "<think>" : "<think></think>";
    return !t->thinks ? "" : thinking ? "<think>\n" : "<think>\n\n</think>\n\n";
}

const char *qw_render_reasoning_end(const qw_template *t) {
    return t->is_qwen4 ? "</think>" : "\n</think>\n\n";
}

bool qw_is_query(const qw_message *m) {
    if (m->role != QW_USER) return false;
    qw_str text = qw_utf8_trim(m->text);
    return !qw_str_starts(text, "<tool_response>") || !qw_str_ends(text, "</tool_response>");
}

static qw_str content(const renderer *r, const qw_message *m) {
    const qw_template *t = r->template;
    bool trims = t->is_qwen4 ? m->role == QW_ASSISTANT : t->thinks;
    return trims ? qw_utf8_trim(m->text) : m->text;
}

/* Markup that Qwen4 tokenizes apart from the text on both sides. */
static void put_piece(const qw_template *t, const char *markup, qw_prompt *out) {
    if (t->is_qwen4) qw_prompt_put_break(out);
    qw_prompt_put_markup(out, markup);
    if (t->is_qwen4) qw_prompt_put_break(out);
}

static void begin_turn(const renderer *r, const char *role) {
    qw_prompt_put_markup(r->out, "<|im_start|>");
    qw_buf_printf(&r->out->text, "%s\n", role);
    if (r->template->is_qwen4) qw_prompt_put_break(r->out);
}

static void end_turn(const renderer *r) {
    qw_prompt_put_markup(r->out, "<|im_end|>\n");
}

static void put_tools(const renderer *r) {
    const qw_tools *tools = &r->conversation->tools;
    qw_prompt_begin_region(r->out, QW_REGION_TOOLS);
    qw_prompt_put_markup(r->out, r->template->tools_before);
    qw_prompt_put_markup(r->out, "\n");
    if (r->template->is_qwen4) qw_prompt_put_break(r->out);
    for (size_t i = 0; i < tools->count; i++) {
        if (tools->items[i].deferred) continue;
        qw_prompt_put_text(r->out, tools->items[i].definition);
        put_piece(r->template, "\n", r->out);
    }
    qw_prompt_put_markup(r->out, "</tools>");
    qw_prompt_put_markup(r->out, r->template->tools_after);
}

/* The blocks of Anthropic's `system` share a turn. */
static size_t put_qwen4_system_turns(const renderer *r) {
    const qw_template *t = r->template;
    const qw_conversation *c = r->conversation;
    size_t count = qw_conversation_preamble(c);
    qw_prompt_begin_region(r->out, c->tools.count == 0 ? 0 : QW_REGION_TOOLS);
    begin_turn(r, "system");
    qw_prompt_put_markup(r->out,
                         wants_thinking(t, c) ? t->effort[c->effort] : QW_EFFORT_LEAD_IN "off.");
    if (c->tools.count > 0) {
        put_piece(t, "\n\n", r->out);
        put_tools(r);
    }
    end_turn(r);
    if (c->tools.count > 0 && count > 0) qw_prompt_mark(r->out, QW_SAVE_TOOLS);
    for (size_t i = 0; i < count; i++) {
        const qw_message *m = &c->messages.items[i];
        qw_prompt_begin_region(r->out, i);
        if (i > 0 && m->is_block)
            put_piece(t, "\n\n", r->out);
        else
            begin_turn(r, "system");
        qw_prompt_put_content(r->out, m, m->text);
        if (i + 1 == count || !m[1].is_block) end_turn(r);
    }
    if (c->tools.count > 0 || count > 0) qw_prompt_mark(r->out, QW_SAVE_SYSTEM);
    return count;
}

static size_t put_joined_system_turn(const renderer *r) {
    const qw_template *t = r->template;
    const qw_conversation *c = r->conversation;
    size_t count = qw_conversation_preamble(c);
    const char *effort = wants_thinking(t, c) ? t->effort[c->effort] : "";
    const char *fallback = count == 0 ? t->default_system : "";
    bool has_text = false;
    for (size_t i = 0; i < count; i++) has_text |= content(r, &c->messages.items[i]).size > 0;
    bool shows_empty = count > 0 && !t->has_effort;
    if (!has_text && !shows_empty && !*effort && !*fallback && c->tools.count == 0) return count;

    qw_prompt_begin_region(r->out, count > 0 || c->tools.count == 0 ? 0 : QW_REGION_TOOLS);
    begin_turn(r, "system");
    qw_prompt_put_markup(r->out, effort);
    const char *separator = *effort ? "\n\n" : "";
    if (c->tools.count > 0) {
        qw_prompt_put_markup(r->out, separator);
        put_tools(r);
        /* The last character can merge with the system text into one token, so the save point goes
         * before it. */
        qw_prompt_mark(r->out, QW_SAVE_TOOLS);
        r->out->save_points.items[r->out->save_points.count - 1].place.offset--;
        separator = "\n\n";
    }
    for (size_t i = 0; i < qw_max(count, 1); i++) {
        qw_str text = count > 0 ? content(r, &c->messages.items[i]) : qw_str_of(fallback);
        if (text.size == 0) continue;
        qw_prompt_begin_region(r->out, i);
        qw_prompt_put_markup(r->out, separator);
        if (count > 0)
            qw_prompt_put_content(r->out, &c->messages.items[i], text);
        else
            qw_prompt_put_text(r->out, text);
        separator = "\n\n";
    }
    end_turn(r);
    qw_prompt_mark(r->out, QW_SAVE_SYSTEM);
    return count;
}

/* Returns the number of system messages that it rendered. */
static size_t put_preamble(const renderer *r) {
    return r->template->is_qwen4 ? put_qwen4_system_turns(r) : put_joined_system_turn(r);
}

static void put_call(const qw_template *t, const qw_call *call, qw_prompt *out) {
    qw_prompt_put_markup(out, "<tool_call>\n<function=");
    qw_prompt_put_text(out, call->name);
    qw_prompt_put_markup(out, ">\n");
    for (qw_json_member m = qw_json_first(call->arguments); m.key; m = qw_json_next(m)) {
        qw_buf_printf(&out->text, "<parameter=%s>\n", m.key);
        if (qw_json_is_string(m.value))
            qw_prompt_put_text(out, qw_json_text(m.value));
        else if (t->json_scalars || qw_json_is_array(m.value) || qw_json_is_object(m.value))
            qw_python_dumps(&out->text, m.value);
        else
            qw_python_str(&out->text, m.value);
        qw_prompt_put_markup(out, "\n</parameter>\n");
    }
    qw_prompt_put_markup(out, "</function>\n</tool_call>");
}

void qw_render_answer(const qw_template *t, qw_str text, const qw_message *m, qw_prompt *out) {
    qw_prompt_put_content(out, m, text);
    for (size_t i = 0; i < m->calls.count; i++) {
        if (!t->is_qwen4)
            qw_prompt_put_markup(out, i > 0 ? "\n" : qw_utf8_trim(text).size > 0 ? "\n\n" : "");
        put_call(t, &m->calls.items[i], out);
    }
}

/* Some clients send the reasoning back inside the text, in <think> tags. */
static void split_inline_reasoning(qw_str *text, qw_str *reasoning) {
    const qw_str open = QW_STR("<think>");
    const qw_str close = QW_STR("</think>");
    size_t first_close = qw_str_find(*text, close);
    if (first_close == QW_NOWHERE) return;
    *reasoning = qw_str_slice(*text, 0, first_close);
    size_t last_open = qw_str_find_last(*reasoning, open);
    if (last_open != QW_NOWHERE) *reasoning = qw_str_from(*reasoning, last_open + open.size);
    *text = qw_str_from(*text, qw_str_find_last(*text, close) + close.size);
    while (qw_str_starts(*text, "\n")) *text = qw_str_from(*text, 1);
}

static void put_generated(const renderer *r, const qw_json *parts) {
    for (size_t i = 0; i < qw_json_length(parts); i++) {
        const qw_json *part = qw_json_at(parts, i);
        size_t id = 0;
        if (qw_json_as_size(part, INT32_MAX, &id) && qw_tokenizer_knows(r->out->tokenizer, id))
            qw_prompt_put_control(r->out, (qw_token)id);
        else
            qw_prompt_put_generated(r->out, qw_json_text(part));
    }
}

static void put_assistant_body(const renderer *r, size_t index) {
    const qw_template *t = r->template;
    const qw_message *m = &r->conversation->messages.items[index];
    if (m->generated && m->shows_reasoning) {
        put_generated(r, m->generated);
        return;
    }
    qw_str text = content(r, m);
    qw_str reasoning = qw_message_reasoning(m);
    if (!m->reasoning.data && t->thinks && !t->has_effort)
        split_inline_reasoning(&text, &reasoning);
    if (t->thinks && m->shows_reasoning) {
        qw_prompt_put_markup(r->out, qw_render_opening(t, true));
        qw_prompt_put_text(r->out, qw_utf8_trim(reasoning));
        qw_prompt_put_markup(r->out, qw_render_reasoning_end(t));
    } else if (t->is_qwen4) {
        qw_prompt_put_markup(r->out, qw_render_opening(t, false));
    }
    qw_render_answer(t, text, m, r->out);
}

/* Consecutive results share one user turn. */
static void put_tool_result(const renderer *r, size_t index) {
    const qw_message *messages = r->conversation->messages.items;
    if (index > 0 && messages[index - 1].role != QW_TOOL)
        qw_prompt_put_markup(r->out, "<|im_start|>user");
    qw_prompt_put_markup(r->out, "\n<tool_response>\n");
    if (messages[index].is_error) qw_prompt_put_text(r->out, QW_STR(ERROR_LINE));
    qw_prompt_put_content(r->out, &messages[index], content(r, &messages[index]));
    qw_prompt_put_markup(r->out, "\n</tool_response>");
    if (index + 1 == r->conversation->messages.count || messages[index + 1].role != QW_TOOL)
        end_turn(r);
}

static void put_message(const renderer *r, size_t index) {
    const qw_message *m = &r->conversation->messages.items[index];
    qw_prompt_begin_region(r->out, index);
    if (m->role == QW_TOOL && !r->template->is_qwen4) {
        put_tool_result(r, index);
        return;
    }
    begin_turn(r, qw_role_name(m->role));
    if (m->is_error) qw_prompt_put_text(r->out, QW_STR(ERROR_LINE));
    if (m->role == QW_ASSISTANT)
        put_assistant_body(r, index);
    else
        qw_prompt_put_content(r->out, m, content(r, m));
    if (m->role == QW_TOOL) put_piece(r->template, "\n", r->out);
    end_turn(r);
}

void qw_render_turns(const qw_template *t, const qw_conversation *c, size_t first, size_t end,
                     qw_prompt *out) {
    renderer r = {t, c, out};
    for (size_t i = first; i < end; i++)
        if (c->messages.items[i].role != QW_SYSTEM) put_message(&r, i);
}

void qw_render_history(const qw_template *t, const qw_conversation *c, qw_prompt *out) {
    renderer r = {t, c, out};
    for (size_t i = put_preamble(&r); i < c->messages.count; i++) put_message(&r, i);
}

void qw_render(const qw_template *t, const qw_conversation *c, qw_prompt *out) {
    const qw_message *messages = c->messages.items;
    size_t end = qw_conversation_history(c);
    renderer r = {t, c, out};
    size_t first_reply = end; /* The first one to the newest human message. */
    for (size_t i = end; i > 0 && !qw_is_query(&messages[i - 1]); i--)
        if (messages[i - 1].role == QW_ASSISTANT) first_reply = i - 1;
    for (size_t i = put_preamble(&r); i < end; i++) {
        put_message(&r, i);
        if (i + 1 == first_reply) qw_prompt_mark(out, QW_SAVE_HUMAN);
    }
    if (c->omits_generation_prompt && !c->continues_last) return;
    qw_prompt_mark(out, QW_SAVE_UNDO);
    qw_prompt_begin_region(out, QW_REGION_OPENING);
    begin_turn(&r, "assistant");
    if (c->continues_last)
        put_assistant_body(&r, end);
    else
        qw_prompt_put_markup(out, qw_render_opening(t, qw_render_thinks(t, c)));
}
