/* constraint.h: which tokens keep a reply within its format, its tool choice and its strict tools.
 * One thread at a time may use it. */
#pragma once
#include "engine/engine.h"
#include "grammar/token_index.h"
#include "reply/parser.h"
#include "text/tokenizer.h"

typedef struct qw_constraint qw_constraint;

/* Borrows its arguments until it is freed. In the reasoning, anything but the end of the turn may
 * come. On failure *out is NULL. */
QW_MUST_USE qw_status qw_constraint_create(const qw_conversation *conversation,
                                           const qw_tokenizer *tokenizer,
                                           const qw_token_index *index, qw_reply_layout layout,
                                           qw_constraint **out, qw_error *err);
void qw_constraint_free(qw_constraint *constraint); /* Accepts NULL. */

/* For the next token. If nothing fits, as when the vocabulary lacks a byte, it allows the end of
 * the turn, which qw_constraint_take then rejects. */
const qw_mask *qw_constraint_mask(qw_constraint *constraint);

/* These return false if the reply no longer fits, and no mask may be asked for after that. */
bool qw_constraint_take(qw_constraint *constraint, qw_token token);
bool qw_constraint_take_text(qw_constraint *constraint, qw_str text);

/* Whether the reply has turned out to be an answer in the request's format, in which nothing is a
 * call. */
bool qw_constraint_is_answer(const qw_constraint *constraint);

/* For qw_parser_config. */
const qw_value_types *qw_constraint_value_types(const qw_constraint *constraint);
