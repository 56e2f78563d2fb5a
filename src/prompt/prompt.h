/* prompt.h: rendered text that knows which of its parts are control tokens, and then its tokens.
 * Only a template's own words become control tokens; the same spelling in a message stays text. */
#pragma once
#include "engine/engine.h"
#include "text/tokenizer.h"

/* A place in the text and, once tokenized, the whole tokens before it. */
typedef struct {
    size_t offset, token;
} qw_place;

typedef struct {
    qw_place place;
    qw_token control; /* What is spelled here, or QW_NO_TOKEN. */
    bool verbatim;    /* The text up to here is the model's own, and is not normalised. */
} qw_seam;

typedef struct {
    qw_place place;
    qw_save_kind kind;
} qw_save_point;

#define QW_REGION_TOOLS SIZE_MAX
#define QW_REGION_OPENING (SIZE_MAX - 1) /* The start of the reply. */

typedef struct {
    qw_place place;
    size_t message; /* Its position in the conversation, or one of the above. */
} qw_region;

/* Set `tokenizer`, zero the rest. */
typedef struct {
    const qw_tokenizer *tokenizer;
    qw_buf text;
    QW_ARRAY(qw_seam) seams;
    QW_ARRAY(qw_save_point) save_points;
    QW_ARRAY(qw_region) regions;
    qw_tokens tokens;
    bool in_generated;
} qw_prompt;

void qw_prompt_free(qw_prompt *prompt);

void qw_prompt_put_markup(qw_prompt *prompt, const char *markup);
void qw_prompt_put_text(qw_prompt *prompt, qw_str text);
/* Text as the model generated it. It reaches to the next control token. */
void qw_prompt_put_generated(qw_prompt *prompt, qw_str text);
void qw_prompt_put_control(qw_prompt *prompt, qw_token control);

void qw_prompt_mark(qw_prompt *prompt, qw_save_kind kind);
void qw_prompt_begin_region(qw_prompt *prompt, size_t message);

/* The message that a token belongs to, once the prompt is tokenized. */
size_t qw_prompt_region_of(const qw_prompt *prompt, size_t token);

/* --- prompt_tokens.c --- */

/* The last prompt that was tokenized: the next usually starts with all of it. Thread-safe. */
typedef struct qw_prompt_memo qw_prompt_memo;
qw_prompt_memo *qw_prompt_memo_create(void);
void qw_prompt_memo_free(qw_prompt_memo *memo);

/* Fills `tokens` and every place. QW_OVERFLOW as soon as there are more than max_tokens. */
QW_MUST_USE qw_status qw_prompt_tokenize(qw_prompt *prompt, qw_prompt_memo *memo, size_t max_tokens,
                                         qw_error *err);
