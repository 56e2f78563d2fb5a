/* chat_messages.h: reads messages and tools in the form of Chat Completions, which Ollama shares.
 */
#pragma once
#include "api/generation_request.h"

/* Also reads the tool choice. *uses_functions says that the tools came as the older `functions`. */
QW_MUST_USE qw_status qw_read_chat_messages(qw_generation_request *request, const qw_json *body,
                                            bool *uses_functions, qw_error *err);

/* Adds a message with the `images` of `json`, which are Ollama's, and then the content json[key].
 */
QW_MUST_USE qw_status qw_add_chat_message(qw_generation_request *request, qw_role role,
                                          size_t index, const qw_json *json, const char *key,
                                          qw_error *err);
