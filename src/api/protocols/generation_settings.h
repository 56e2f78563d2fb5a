/* generation_settings.h: the settings that say how to generate: sampling, token limits, stop
 * strings, output format and forced output. Every route accepts every protocol's names for them. */
#pragma once
#include "api/generation_request.h"

/* Also reads the thinking switches and continue_final_message. Call it after the messages have been
 * read, and after setting the protocol's defaults for `thinking` and `continues_last`. */
QW_MUST_USE qw_status qw_read_chat_settings(qw_generation_request *request, const qw_json *body,
                                            qw_error *err);

/* For a bare prompt, whose output cannot be constrained. */
QW_MUST_USE qw_status qw_read_completion_settings(qw_generation_request *request,
                                                  const qw_json *body, size_t default_tokens,
                                                  qw_error *err);

/* Whether the last message is one that a reply can continue. */
bool qw_ends_with_answer(const qw_conversation *conversation);
