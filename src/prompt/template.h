/* template.h: the differences between the supported chat templates. render.c has what they share.
 */
#pragma once
#include "prompt/conversation.h"

/* How a system turn states the reasoning effort. The level and a full stop follow. */
#define QW_EFFORT_LEAD_IN "Reasoning effort is set to "

typedef struct {
    const char *name;
    bool thinks; /* Replies have a <think> block, and message texts are trimmed. */
    bool thinks_by_default;
    bool thinking_disabled; /* By the server, whatever a request asks for. */
    bool can_preserve;      /* It has the preserve_thinking switch. */
    bool preserves_by_default;
    bool json_scalars; /* An argument is spelled true, not True. */
    bool has_effort;   /* From Qwen3.8 on: see `effort`. It also leaves <think> in a text alone. */
    /* Qwen4's format: the effort and the tools have a turn of their own, and so has each system
     * message and tool result. No line breaks part a reply's reasoning, text and calls. Only a
     * reply's text is trimmed, and markup and text are tokenized apart. */
    bool is_qwen4;
    bool knows_tools; /* The model was trained to call tools. */
    /* A Qwen model whose template is missing, or does not hold the tool instructions that the model
     * was trained on. */
    bool lacks_tool_instructions;

    /* Fixed text from the model's own template. Never NULL. */
    char *default_system;
    char *tools_before, *tools_after;
    char *effort[4]; /* By qw_effort; the start of the first system turn. */
} qw_template;

/* Recognises the template of the model in `dir`, and warns if it is none of those that qwarm is
 * tested against. Without a template, or with dir NULL, a `qwen` model gets Qwen3.5's rules. */
QW_MUST_USE qw_status qw_template_load(const char *dir, bool qwen, qw_template *out, qw_error *err);

/* The same from the template's text, which is empty if the model has none. */
QW_MUST_USE qw_status qw_template_parse(qw_str text, bool qwen, qw_template *out, qw_error *err);

/* Copies the trained tool instructions from the text of another template, such as the publisher's.
 * Returns false if that does not hold them either. */
bool qw_template_take_tool_instructions(qw_template *template, qw_str other_template);

void qw_template_free(qw_template *template);
