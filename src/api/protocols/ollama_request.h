/* ollama_request.h: reads requests for Ollama's /api/chat and /api/generate. ollama.c writes the
 * answers. */
#pragma once
#include "api/protocols/bare_prompt.h"

QW_MUST_USE qw_status qw_ollama_read_chat(qw_generation_request *request, const qw_json *body,
                                          qw_error *err);

/* Fills `bare` if the prompt is raw or has a suffix, and otherwise the request's conversation. */
QW_MUST_USE qw_status qw_ollama_read_generate(qw_generation_request *request, const qw_json *body,
                                              qw_bare_prompt *bare, qw_error *err);
