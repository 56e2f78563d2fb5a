#include "api/protocols/fields.h"
#include "api/protocols/responses.h"

/* The model sees one flat list of functions. */
static qw_str qualified_name(qw_conversation *c, qw_str group, qw_str name) {
    if (group.size == 0) return name;
    qw_buf joined = {0};
    qw_buf_append(&joined, group);
    if (!qw_str_ends(group, "__")) qw_buf_puts(&joined, "__");
    qw_buf_append(&joined, name);
    return qw_conversation_keep_text(c, &joined);
}

/* A custom tool takes raw text, which suits a model that writes raw parameters anyway. */
static const qw_json *freeform_parameters(qw_conversation *c, const qw_json *tool) {
    qw_str grammar = qw_json_get_text(qw_json_get(tool, "format"), "definition");
    qw_buf text = {0};
    qw_buf_puts(&text, "{\"type\":\"object\",\"properties\":{\"input\":{\"type\":\"string\","
                       "\"description\":\"The raw input");
    if (grammar.size > 0) qw_buf_puts(&text, ", in this grammar:\\n");
    qw_json_escape(&text, grammar);
    qw_buf_puts(&text, "\"}},\"required\":[\"input\"]}");
    qw_json *schema = json_tokener_parse(text.data);
    qw_buf_free(&text);
    return qw_conversation_keep_json(c, schema);
}

typedef struct {
    qw_conversation *conversation;
    qw_str group;
} tool_scope;

static qw_status read_tool(void *context, const qw_json *json, size_t index, qw_error *err) {
    enum { MAX_GROUP_BYTES = 128 };
    const tool_scope *scope = context;
    qw_conversation *c = scope->conversation;
    qw_str type = qw_json_get_text(json, "type");
    bool freeform = qw_str_is(type, "custom");
    bool is_group = qw_str_is(type, "namespace");
    if (!freeform && !is_group && type.size > 0 && !qw_str_is(type, "function")) {
        qw_add_hosted_tool(c, type);
        return QW_OK;
    }
    if (qw_json_get(json, "function")) json = qw_json_get(json, "function");
    qw_str name;
    QW_TRY(qw_read_name(json, &name, err));
    if (is_group && name.size > MAX_GROUP_BYTES)
        return QW_FAIL(err, QW_INVALID, "a namespace's name may have at most %d bytes",
                       MAX_GROUP_BYTES);
    if (is_group) return qw_read_each(json, "tools", read_tool, &(tool_scope){c, name}, err);
    qw_tool *tool = qw_conversation_add_tool(
        c, qualified_name(c, scope->group, name), qw_json_get(json, "description"),
        freeform ? freeform_parameters(c, json) : qw_json_get(json, "parameters"));
    tool->freeform = freeform;
    tool->group = scope->group;
    tool->short_name = name;
    return qw_json_read_bool(json, "strict", &tool->strict, err);
}

/* One reply comes back as several items, which this gathers into one message. */
typedef struct {
    qw_conversation *conversation;
    bool open;
    qw_message reply;
    qw_buf text, reasoning;
} gatherer;

static void close_reply(gatherer *g) {
    if (!g->open) return;
    g->reply.text = qw_conversation_keep_text(g->conversation, &g->text);
    if (g->reasoning.data)
        g->reply.reasoning = qw_conversation_keep_text(g->conversation, &g->reasoning);
    QW_PUSH(&g->conversation->messages, g->reply);
    g->open = false;
}

static void open_reply(gatherer *g, size_t index, bool anew) {
    if (anew) close_reply(g);
    if (!g->open) g->reply = (qw_message){.role = QW_ASSISTANT, .index = index};
    g->open = true;
}

static qw_status read_message(gatherer *g, const qw_json *item, size_t index, qw_error *err) {
    qw_role role = QW_USER;
    QW_TRY(qw_read_role(item, &role, err));
    if (role == QW_ASSISTANT) {
        open_reply(g, index, g->text.size > 0 && g->reply.calls.count == 0);
        return qw_append_content(g->conversation, qw_json_get(item, "content"), &g->text, err);
    }
    close_reply(g);
    qw_str text;
    QW_TRY(qw_read_content(g->conversation, qw_json_get(item, "content"), &text, err));
    qw_conversation_add(g->conversation, role, index, text);
    return QW_OK;
}

static qw_status read_call(gatherer *g, const qw_json *item, bool freeform, qw_error *err) {
    qw_conversation *c = g->conversation;
    qw_str name;
    QW_TRY(qw_read_name(item, &name, err));
    qw_json *arguments = qw_json_get(item, "arguments");
    if (freeform) {
        arguments = qw_conversation_keep_json(c, json_object_new_object());
        json_object_object_add(arguments, "input", qw_json_string(qw_json_get_text(item, "input")));
    }
    qw_conversation_add_call(c, &g->reply, qw_json_get_text(item, "call_id"),
                             qualified_name(c, qw_json_get_text(item, "namespace"), name),
                             arguments);
    return QW_OK;
}

static qw_status read_item(void *context, const qw_json *item, size_t index, qw_error *err) {
    gatherer *g = context;
    qw_conversation *c = g->conversation;
    qw_str type = qw_json_get_text(item, "type");
    if (type.size == 0 || qw_str_is(type, "message")) return read_message(g, item, index, err);
    if (qw_str_is(type, "item_reference"))
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "qwarm stores no responses, so send the item itself (store: false)");
    if (qw_str_is(type, "reasoning")) {
        const qw_json *content = qw_json_get(item, "content");
        open_reply(g, index, g->text.size > 0 || g->reply.calls.count > 0);
        return qw_append_content(c,
                                 qw_json_length(content) ? content : qw_json_get(item, "summary"),
                                 &g->reasoning, err);
    }
    if (qw_str_ends(type, "_output")) {
        const qw_json *output = qw_json_get(item, "output");
        qw_buf text = {0};
        qw_status st = qw_json_is_object(output) ? qw_append_part(c, output, &text, err)
                                                 : qw_append_content(c, output, &text, err);
        close_reply(g);
        qw_conversation_add(c, QW_TOOL, index, qw_conversation_keep_text(c, &text))->call_id =
            qw_json_get_text(item, "call_id");
        return st;
    }
    open_reply(g, index, false);
    bool freeform = qw_str_is(type, "custom_tool_call");
    if (freeform || qw_str_is(type, "function_call")) return read_call(g, item, freeform, err);
    return qw_append_part(c, item, &g->text, err); /* A hosted tool's call leaves a note. */
}

static qw_status read_input(qw_generation_request *x, qw_error *err) {
    qw_conversation *c = &x->conversation;
    qw_str instructions = QW_STR("");
    QW_TRY(qw_json_read_text(x->body, "instructions", &instructions, err));
    if (instructions.size > 0) qw_conversation_add(c, QW_SYSTEM, 0, instructions);
    const qw_json *input = qw_json_get(x->body, "input");
    if (qw_json_is_string(input)) {
        qw_conversation_add(c, QW_USER, 0, qw_json_text(input));
        return QW_OK;
    }
    if (qw_json_length(input) == 0)
        return QW_FAIL(err, QW_INVALID, "'input' must be a string or a list of at least one item");
    gatherer g = {.conversation = c};
    qw_status st = qw_read_each(x->body, "input", read_item, &g, err);
    close_reply(&g);
    return st;
}

qw_status qw_responses_read(qw_generation_request *x, qw_error *err) {
    static const char *const STORED[] = {"previous_response_id", "conversation"};
    qw_conversation *c = &x->conversation;
    for (size_t i = 0; i < QW_COUNT(STORED); i++)
        if (qw_json_get(x->body, STORED[i]))
            return QW_FAIL(
                err, QW_UNSUPPORTED,
                "'%s' is not supported: qwarm stores no responses. Send the whole conversation as "
                "'input'; what was computed before is reused",
                STORED[i]);
    QW_TRY(qw_read_tools(x, read_tool, &(tool_scope){c, QW_STR("")}, err));
    QW_TRY(read_input(x, err));
    QW_TRY(qw_read_tool_choice(x, err));
    if (c->required_tool.size > 0)
        c->required_tool =
            qualified_name(c, qw_json_get_text(qw_json_get(x->body, "tool_choice"), "namespace"),
                           c->required_tool);
    QW_TRY(
        qw_read_format(c, qw_json_get(qw_json_get(x->body, "text"), "format"), "text.format", err));
    qw_read_effort(c, qw_json_get(qw_json_get(x->body, "reasoning"), "effort"), true);
    QW_TRY(qw_read_template_switches(x, err));
    return qw_read_generation(x, 1, SIZE_MAX, err);
}
