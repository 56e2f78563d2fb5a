#include "api/protocols/thinking.h"

#include "api/protocols/fields.h"

#define OFF_WORDS "none off disabled false no"
#define ON_WORDS "on enabled true yes adaptive auto"

typedef enum {
    SWITCH,          /* Must mean on or off. */
    INVERTED_SWITCH, /* Likewise, but true means off. */
    SWITCH_OR_LEVEL, /* Any other word is a level of effort, and turns thinking on. */
    LEVEL,           /* A level of effort, which leaves thinking as it is. "none" turns it off. */
} field_kind;

/* A later field overrides an earlier one: efforts come first, then switches, then the template's
 * own variables. */
static const struct {
    const char *path;
    field_kind kind;
} FIELDS[] = {
    {"output_config.effort", LEVEL},
    {"reasoning", SWITCH_OR_LEVEL},
    {"reasoning.effort", SWITCH_OR_LEVEL},
    {"reasoning_effort", SWITCH_OR_LEVEL},
    {"reasoning.enabled", SWITCH},
    {"disable_reasoning", INVERTED_SWITCH},
    {"think", SWITCH_OR_LEVEL},
    {"thinking", SWITCH_OR_LEVEL},
    {"thinking.enabled", SWITCH},
    {"thinking.type", SWITCH_OR_LEVEL},
    {"enable_thinking", SWITCH},
    {"chat_template_args.enable_thinking", SWITCH},
    {"chat_template_kwargs.reasoning_effort", LEVEL},
    {"chat_template_kwargs.thinking", SWITCH_OR_LEVEL},
    {"chat_template_kwargs.enable_thinking", SWITCH},
};

/* A boolean, a number or one of the words. Anything else is QW_UNSET. */
static qw_switch switch_of(const qw_json *value) {
    if (qw_json_is_bool(value) || qw_json_is_number(value))
        return json_object_get_boolean(value) ? QW_ON : QW_OFF;
    if (qw_is_one_of(qw_json_text(value), OFF_WORDS)) return QW_OFF;
    return qw_is_one_of(qw_json_text(value), ON_WORDS) ? QW_ON : QW_UNSET;
}

static qw_status read_switch(const qw_json *body, const char *path, bool inverted, qw_switch *out,
                             qw_error *err) {
    const qw_json *value = qw_field_at(body, path);
    if (!value) return QW_OK;
    if (switch_of(value) == QW_UNSET)
        return QW_FAIL(err, QW_INVALID, "'%s' must be true or false", path);
    *out = (switch_of(value) == QW_ON) != inverted ? QW_ON : QW_OFF;
    return QW_OK;
}

static void read_level(qw_conversation *c, const qw_json *value, bool turns_on) {
    qw_str level = qw_json_text(value);
    qw_switch meaning = switch_of(value);
    if (meaning == QW_UNSET && level.size > 0) {
        c->effort = qw_is_one_of(level, "minimal low") ? QW_EFFORT_LOW
                    : qw_is_one_of(level, "medium")    ? QW_EFFORT_MEDIUM
                    : qw_is_one_of(level, "xhigh max") ? QW_EFFORT_XHIGH
                                                       : QW_EFFORT_HIGH;
        meaning = QW_ON;
    }
    if (meaning == QW_OFF || (meaning == QW_ON && turns_on)) c->thinking = meaning;
}

qw_status qw_read_thinking(qw_conversation *c, const qw_json *body, qw_error *err) {
    for (size_t i = 0; i < QW_COUNT(FIELDS); i++) {
        field_kind kind = FIELDS[i].kind;
        if (kind == SWITCH || kind == INVERTED_SWITCH)
            QW_TRY(read_switch(body, FIELDS[i].path, kind == INVERTED_SWITCH, &c->thinking, err));
        else
            read_level(c, qw_field_at(body, FIELDS[i].path), kind == SWITCH_OR_LEVEL);
    }
    QW_TRY(read_switch(body, "preserve_thinking", false, &c->preserve_thinking, err));
    return read_switch(body, "chat_template_kwargs.preserve_thinking", false, &c->preserve_thinking,
                       err);
}

qw_status qw_read_thinking_budget(const qw_json *body, size_t *tokens, qw_error *err) {
    static const char *const PATHS[] = {
        "thinking.budget_tokens", "reasoning.max_tokens",
        "reasoning_budget",       "reasoning_budget_tokens",
        "thinking_budget",        "thinking_token_budget",
        "thinking_budget_tokens", "chat_template_kwargs.thinking_budget"};
    *tokens = SIZE_MAX;
    for (size_t i = 0; i < QW_COUNT(PATHS); i++) {
        const qw_json *value = qw_field_at(body, PATHS[i]);
        if (value && !qw_means_off(value) && !qw_json_as_size(value, SIZE_MAX, tokens))
            return QW_FAIL(err, QW_INVALID, "'%s' must be a whole number of at least 0, or -1",
                           PATHS[i]);
    }
    return QW_OK;
}
