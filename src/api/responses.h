/* responses.h: OpenAI's Responses. responses_request.c reads one, and responses.c answers it. */
#pragma once
#include "api/exchange.h"

QW_MUST_USE qw_status qw_responses_read(qw_exchange *x, qw_error *err);
