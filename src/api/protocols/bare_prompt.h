/* bare_prompt.h: prompts that go to the model without the chat template. */
#pragma once
#include "api/generation_request.h"

/* Starts zeroed. Its owner frees tokens.items, even after a failure. */
typedef struct {
    qw_tokens tokens;
    qw_str text; /* Its data is NULL unless the client sent the whole prompt as one text. */
    bool is_ids, dropped_files;
} qw_bare_prompt;

/* Reads text, in which control tokens count, or a list of token ids. */
QW_MUST_USE qw_status qw_read_bare_prompt(qw_generation_request *request, const qw_json *json,
                                          size_t max_tokens, qw_bare_prompt *out, qw_error *err);

/* Leaves out the oldest files if the context has no room for them and a reply. Call it after the
 * token limit has been read. */
QW_MUST_USE qw_status qw_read_fim_prompt(qw_generation_request *request, const qw_fim_input *input,
                                         size_t max_tokens, qw_bare_prompt *out, qw_error *err);

QW_MUST_USE qw_status qw_start_bare_turn(qw_generation_request *request,
                                         const qw_bare_prompt *prompt, qw_turn **out,
                                         qw_error *err);
