/* responses.h: OpenAI's Responses. responses_request.c reads one, and responses.c answers it. */
#pragma once
#include "api/generation_request.h"

QW_MUST_USE qw_status qw_responses_read(qw_generation_request *x, qw_error *err);
