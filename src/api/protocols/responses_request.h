/* responses_request.h: reads a request of OpenAI's Responses. responses.c writes the answer. */
#pragma once
#include "api/generation_request.h"

QW_MUST_USE qw_status qw_responses_read(qw_generation_request *request, const qw_json *body,
                                        qw_error *err);
