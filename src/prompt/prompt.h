/* prompt.h: a rendered prompt: its text, the control tokens in it, and its token ids.
 * Only the template's markup becomes control tokens; the same spelling in a message stays text. */
#pragma once
#include "engine/engine.h"
#include "prompt/conversation.h"
#include "prompt/token_cache.h"

#define QW_VISION_START "<|vision_start|>"
#define QW_VISION_END "<|vision_end|>"
#define QW_IMAGE_PAD "<|image_pad|>"

/* A byte offset in the text and, once tokenized, the number of whole tokens before it. */
typedef struct {
    size_t offset, token;
} qw_place;

/* A run is plain text up to a control token or a break. Each is tokenized on its own. */
typedef struct {
    qw_place end;
    qw_token control;           /* The token that follows it, or QW_NO_TOKEN. */
    bool verbatim;              /* The model generated it, so it gets no Unicode normalisation. */
    const qw_image_part *image; /* Its tokens take the place of `control`; or NULL. */
} qw_text_run;

typedef struct {
    qw_place place;
    qw_save_kind kind;
} qw_save_point;

#define QW_REGION_TOOLS SIZE_MAX
#define QW_REGION_OPENING (SIZE_MAX - 1) /* The generation prompt. */

/* The start of the text that one message, or the list of tools, was rendered to. */
typedef struct {
    qw_place place;
    size_t message; /* Its position in the conversation, or one of the above. */
} qw_region;

/* Set `tokenizer` and `epoch`, and zero the rest. */
typedef struct {
    const qw_tokenizer *tokenizer;
    uint64_t epoch; /* The store's clear epoch when the request arrived. */
    qw_buf text;
    QW_ARRAY(qw_text_run) runs;
    QW_ARRAY(qw_save_point) save_points;
    QW_ARRAY(qw_region) regions;
    qw_tokens tokens;
    QW_ARRAY(qw_prompt_image) images; /* Filled with `tokens`. They borrow their sources. */
    bool in_generated;                /* The open run is verbatim. */
} qw_prompt;

void qw_prompt_free(qw_prompt *prompt);

void qw_prompt_put_markup(qw_prompt *prompt, const char *markup);
void qw_prompt_put_text(qw_prompt *prompt, qw_str text);
/* Text as the model generated it. The whole run becomes verbatim. */
void qw_prompt_put_generated(qw_prompt *prompt, qw_str text);
void qw_prompt_put_control(qw_prompt *prompt, qw_token control);
/* No token spans a break. */
void qw_prompt_put_break(qw_prompt *prompt);
/* Text with the message's images in their places. If it has any, `text` must be a part of its own.
 */
void qw_prompt_put_content(qw_prompt *prompt, const qw_message *message, qw_str text);

void qw_prompt_mark(qw_prompt *prompt, qw_save_kind kind);
void qw_prompt_begin_region(qw_prompt *prompt, size_t message);

/* For a prompt without text. A retry resumes just before its last token. */
void qw_prompt_set_tokens(qw_prompt *prompt, const qw_tokens *tokens);

/* Where a token starts in the text, once the prompt is tokenized. */
size_t qw_prompt_offset_of(const qw_prompt *prompt, size_t token);

/* The message that a token belongs to, once the prompt is tokenized. */
size_t qw_prompt_region_of(const qw_prompt *prompt, size_t token);

/* Fills `tokens` and the token of every place. QW_OVERFLOW as soon as there are more than
 * max_tokens. Call it once, after the last text was added. */
QW_MUST_USE qw_status qw_prompt_tokenize(qw_prompt *prompt, qw_token_cache *cache,
                                         size_t max_tokens, qw_error *err);
