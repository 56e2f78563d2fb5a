/* fields.h: the parts of a request that the protocols share. Unknown fields are ignored. */
#pragma once
#include "api/generation_request.h"

/* Sampling, the token limits, stop strings and forced output, under any protocol's names. */
QW_MUST_USE qw_status qw_read_generation(qw_generation_request *x, size_t least_tokens,
                                         size_t default_tokens, qw_error *err);

/* Reads an effort such as "low". With `switches`, "none" turns thinking off and the rest turn it
 * on. */
void qw_read_effort(qw_conversation *conversation, const qw_json *effort, bool switches);

/* chat_template_kwargs, which overrides each protocol's own switches. */
QW_MUST_USE qw_status qw_read_template_switches(qw_generation_request *x, qw_error *err);

/* In any case; "developer" is the system. */
QW_MUST_USE qw_status qw_read_role(const qw_json *message, qw_role *out, qw_error *err);

/* Appends one part of a content array: its text, or a note in place of what the model cannot read.
 */
QW_MUST_USE qw_status qw_append_part(const qw_conversation *conversation, const qw_json *part,
                                     qw_buf *out, qw_error *err);

/* A string, null, or an array of parts, which are joined with nothing. */
QW_MUST_USE qw_status qw_append_content(const qw_conversation *conversation, const qw_json *content,
                                        qw_buf *out, qw_error *err);
QW_MUST_USE qw_status qw_read_content(qw_conversation *conversation, const qw_json *content,
                                      qw_str *out, qw_error *err);

/* Calls `read` on each element of the array body[key], which must be an object. An error gets the
 * element's place. */
typedef qw_status qw_element_fn(void *context, const qw_json *element, size_t index, qw_error *err);
QW_MUST_USE qw_status qw_read_each(const qw_json *object, const char *key, qw_element_fn *read,
                                   void *context, qw_error *err);

/* qw_read_each on the request's tools. */
QW_MUST_USE qw_status qw_read_tools(qw_generation_request *x, qw_element_fn *read, void *context,
                                    qw_error *err);

/* A string that must be there. */
QW_MUST_USE qw_status qw_read_name(const qw_json *object, qw_str *out, qw_error *err);

/* Puts a note in the list of tools, in place of one that the provider would have run. */
void qw_add_hosted_tool(qw_conversation *conversation, qw_str type);

/* OpenAI's tool_choice and parallel_tool_calls. */
QW_MUST_USE qw_status qw_read_tool_choice(qw_generation_request *x, qw_error *err);

/* A format under any protocol's layout, or NULL. `field` is its name, and is kept. */
QW_MUST_USE qw_status qw_read_format(qw_conversation *conversation, const qw_json *format,
                                     const char *field, qw_error *err);

/* An array of token ids. */
QW_MUST_USE qw_status qw_read_token_ids(const qw_tokenizer *tokenizer, const qw_json *array,
                                        qw_tokens *out, qw_error *err);
