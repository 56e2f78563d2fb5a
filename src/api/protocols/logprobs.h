/* logprobs.h: log-probabilities in the form of Chat Completions, which Ollama shares. */
#pragma once
#include "api/generation_request.h"

QW_MUST_USE qw_status qw_read_logprobs(qw_generation_request *request, const qw_json *body,
                                       qw_error *err);

/* Writes an array of the turn's samples from *sent on, and advances *sent. */
void qw_put_logprobs(qw_generation_request *request, const char *key, size_t *sent);
