#include "chat/preamble.h"

#include <stdlib.h>

typedef QW_ARRAY(qw_digest) digests;

static digests system_digests(const qw_conversation *c, qw_digest (*digest)(const qw_message *)) {
    digests list = {0};
    QW_RESERVE(&list, 0);
    for (size_t i = 0, count = qw_conversation_preamble(c); i < count; i++)
        QW_PUSH(&list, digest(&c->messages.items[i]));
    return list;
}

static digests tool_digests(const qw_tools *tools) {
    digests list = {0};
    QW_RESERVE(&list, 0);
    for (size_t i = 0; i < tools->count; i++)
        if (!tools->items[i].deferred) QW_PUSH(&list, qw_digest_tool(&tools->items[i]));
    return list;
}

qw_preamble_id qw_preamble_identify(const qw_conversation *c) {
    digests system = system_digests(c, qw_digest_message);
    digests tools = tool_digests(&c->tools);
    qw_preamble_id id = {.layout = qw_sha256(system.items, system.count * sizeof(qw_digest))};
    for (size_t i = 0; i < c->tools.count; i++)
        if (!c->tools.items[i].deferred)
            id.layout = qw_digest_text(id.layout, c->tools.items[i].definition);
    id.system = qw_digest_set(system.items, system.count);
    id.tools = qw_digest_set(tools.items, tools.count);
    free(tools.items);
    free(system.items);
    return id;
}

qw_json *qw_preamble_describe(const qw_conversation *c) {
    qw_json *system = json_object_new_array();
    qw_json *tools = json_object_new_array();
    for (size_t i = 0, count = qw_conversation_preamble(c); i < count; i++) {
        qw_hex block = qw_digest_hex(qw_digest_message(&c->messages.items[i]));
        json_object_array_add(system, json_object_new_string(block.text));
    }
    for (size_t i = 0; i < c->tools.count; i++)
        if (!c->tools.items[i].deferred)
            json_object_array_add(tools, qw_json_string(c->tools.items[i].definition));
    qw_json *description = json_object_new_object();
    json_object_object_add(description, "system", system);
    json_object_object_add(description, "tools", tools);
    return description;
}

typedef struct {
    qw_digest digest;
    size_t position;
} labelled;

static int by_digest(const void *a, const void *b) {
    const labelled *x = a;
    const labelled *y = b;
    int order = memcmp(&x->digest, &y->digest, sizeof x->digest);
    return order ? order : qw_compare(x->position, y->position);
}

static labelled *sorted(const digests *list) {
    labelled *labels = qw_alloc(list->count, sizeof *labels);
    for (size_t i = 0; i < list->count; i++) labels[i] = (labelled){list->items[i], i};
    qsort(labels, list->count, sizeof *labels, by_digest);
    return labels;
}

/* Moves the elements, whose digests are `have`, into the order of `wanted`. Returns false, and
 * moves nothing, unless both lists hold the same digests. */
static bool permute(void *elements, size_t size, const digests *have, const digests *wanted) {
    if (have->count != wanted->count || have->count == 0) return false;
    labelled *from = sorted(have);
    labelled *to = sorted(wanted);
    char *copy = qw_clone(elements, have->count, size);
    bool same = true;
    for (size_t i = 0; i < have->count; i++) same &= qw_digest_equal(from[i].digest, to[i].digest);
    for (size_t i = 0; i < have->count && same; i++)
        memcpy((char *)elements + to[i].position * size, copy + from[i].position * size, size);
    free(copy);
    free(to);
    free(from);
    return same;
}

void qw_preamble_reorder_system(qw_conversation *c, const qw_json *wanted,
                                qw_digest (*digest)(const qw_message *)) {
    digests have = system_digests(c, digest);
    digests order = {0};
    qw_digest block;
    for (size_t i = 0; qw_digest_parse(qw_json_text(qw_json_at(wanted, i)).data, &block); i++)
        QW_PUSH(&order, block);
    permute(c->messages.items, sizeof(qw_message), &have, &order);
    free(order.items);
    free(have.items);
}

static void move_deferred_last(qw_tools *tools) {
    qw_tool *copy = qw_clone(tools->items, tools->count, sizeof *copy);
    size_t next = 0;
    for (size_t i = 0; i < tools->count; i++)
        if (!copy[i].deferred) tools->items[next++] = copy[i];
    for (size_t i = 0; i < tools->count; i++)
        if (copy[i].deferred) tools->items[next++] = copy[i];
    free(copy);
}

static qw_tools described_tools(const qw_json *description) {
    const qw_json *definitions = qw_json_get(description, "tools");
    qw_tools tools = {0};
    for (size_t i = 0; i < qw_json_length(definitions); i++)
        QW_PUSH(&tools, (qw_tool){.definition = qw_json_text(qw_json_at(definitions, i))});
    return tools;
}

void qw_preamble_reorder(qw_conversation *c, const qw_json *description) {
    qw_preamble_reorder_system(c, qw_json_get(description, "system"), qw_digest_message);
    qw_preamble_reorder_tools(c, description);
}

void qw_preamble_reorder_tools(qw_conversation *c, const qw_json *description) {
    if (c->tools.count == 0) return;
    move_deferred_last(&c->tools);
    qw_tools described = described_tools(description);
    digests have = tool_digests(&c->tools);
    digests order = tool_digests(&described);
    if (permute(c->tools.items, sizeof(qw_tool), &have, &order))
        for (size_t i = 0; i < described.count; i++)
            c->tools.items[i].definition = described.items[i].definition;
    free(order.items);
    free(have.items);
    free(described.items);
}

void qw_preamble_restore_tools(qw_conversation *c, const qw_json *description) {
    qw_tools described = described_tools(description);
    for (size_t i = 0; i < described.count; i++) {
        qw_tool tool = described.items[i];
        qw_json *definition = NULL;
        qw_error ignored;
        if (qw_json_parse(tool.definition, SIZE_MAX, &definition, &ignored) == QW_OK)
            qw_conversation_keep_json(c, definition);
        /* The schema's defaults are needed to compare calls. */
        const qw_json *function = qw_json_get(definition, "function");
        tool.name = qw_json_get_text(function ? function : definition, "name");
        tool.parameters = qw_json_get(function ? function : definition, "parameters");
        QW_PUSH(&c->tools, tool);
        c->call_policy = QW_CALLS_NONE;
    }
    free(described.items);
}
