#include "api/failure.h"

#include "base/json.h"

typedef struct {
    unsigned http_status;
    const char *openai_type, *openai_code, *anthropic_type;
} error_names;

/* The first is for an overflow, and the last for any other status. */
static const error_names NAMES[QW_FAILURE_REASONS] = {
    {400, "invalid_request_error", "context_length_exceeded", "invalid_request_error"},
    {400, "invalid_request_error", "invalid_request", "invalid_request_error"},
    {401, "authentication_error", "invalid_api_key", "authentication_error"},
    {403, "permission_error", "forbidden", "permission_error"},
    {404, "invalid_request_error", "not_found", "not_found_error"},
    {405, "invalid_request_error", "method_not_allowed", "invalid_request_error"},
    {413, "invalid_request_error", "request_too_large", "request_too_large"},
    {415, "invalid_request_error", "unsupported_encoding", "invalid_request_error"},
    {429, "rate_limit_error", "rate_limit_exceeded", "rate_limit_error"},
    {503, "server_error", "unavailable", "overloaded_error"},
    {500, "server_error", "server_error", "api_error"},
};

size_t qw_failure_reason(qw_failure failure) {
    if (failure.overflow) return 0;
    size_t reason = 1;
    while (reason + 1 < QW_FAILURE_REASONS && NAMES[reason].http_status != failure.http_status)
        reason++;
    return reason;
}

const char *qw_reason_code(size_t reason) {
    return NAMES[reason].openai_code;
}

qw_failure qw_failure_of(qw_status status, const qw_error *err) {
    qw_failure failure = {500, err->message, status == QW_OVERFLOW};
    if (status == QW_INVALID || status == QW_UNSUPPORTED || status == QW_OVERFLOW)
        failure.http_status = 400;
    if (status == QW_REFUSED) failure.http_status = 403;
    if (status == QW_NOT_FOUND) failure.http_status = 404;
    if (status == QW_BUSY) failure.http_status = 429;
    if (status == QW_UNAVAILABLE || status == QW_DEVICE_LOST) failure.http_status = 503;
    return failure;
}

const char *qw_failure_code(qw_failure failure) {
    return qw_reason_code(qw_failure_reason(failure));
}

void qw_failure_write(qw_buf *out, qw_dialect dialect, qw_failure failure) {
    const error_names *names = &NAMES[qw_failure_reason(failure)];
    qw_json_begin_object(out, NULL);
    if (dialect == QW_OLLAMA) {
        qw_json_put_string(out, "error", failure.message);
        qw_json_end_object(out);
        return;
    }
    if (dialect == QW_ANTHROPIC) qw_json_put_string(out, "type", "error");
    qw_json_begin_object(out, "error");
    qw_json_put_string(out, "type",
                       dialect == QW_ANTHROPIC ? names->anthropic_type : names->openai_type);
    if (dialect == QW_OPENAI) {
        qw_json_put_string(out, "code", qw_failure_code(failure));
        qw_json_put_null(out, "param");
    }
    qw_json_put_string(out, "message", failure.message);
    qw_json_end_object(out);
    qw_json_end_object(out);
}
