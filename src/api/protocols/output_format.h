/* output_format.h: the fields that constrain a reply. None is ignored: a client that sends one
 * relies on it, so each is either enforced or refused by name. */
#pragma once
#include "api/generation_request.h"

/* Sets conversation.format, from the fields of any protocol or of another server. */
QW_MUST_USE qw_status qw_read_output_format(qw_generation_request *request, const qw_json *body,
                                            qw_error *err);
