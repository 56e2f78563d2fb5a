/* template.h: what sets one model's chat template apart. render.c has the rules that they share. */
#pragma once
#include "prompt/conversation.h"

typedef struct {
    const char *name;
    bool thinks; /* Qwen's turns: trimmed, and with a block of reasoning. */
    bool thinks_by_default;
    bool can_preserve; /* It has preserve_thinking. */
    bool preserves_by_default;
    bool json_scalars; /* An argument is spelled true, not True. */
    bool has_effort;   /* Qwen3.8: see `effort`. It also leaves inline reasoning alone. */
    bool knows_tools;

    /* Prose from the model's own template. Never NULL. */
    char *default_system;
    char *tools_before, *tools_after;
    char *effort[3]; /* By qw_effort; the first sentence of the system turn. */
} qw_template;

/* Recognises the template of the model in `dir`, and warns if it is none of those that qwarm is
 * tested against. Without a template, or with dir NULL, a `qwen` model gets Qwen3.5's rules. */
QW_MUST_USE qw_status qw_template_load(const char *dir, bool qwen, qw_template *out, qw_error *err);

/* The same from the template's text, which is empty if the model has none. */
QW_MUST_USE qw_status qw_template_parse(qw_str text, bool qwen, qw_template *out, qw_error *err);
void qw_template_free(qw_template *template);
