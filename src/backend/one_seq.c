#include "backend/one_seq.h"

qw_status qw_backend_run_span(qw_backend *backend, qw_span span, qw_error *err) {
    QW_TRY(backend->ops->reserve(backend, span.seq, span.seq->length + span.count, err));
    return backend->ops->run(backend, &span, 1, err);
}

qw_status qw_backend_prefill(qw_backend *backend, qw_seq *seq, const qw_token *tokens, size_t count,
                             qw_logits want, float *logits, qw_error *err) {
    qw_span span = {seq, QW_PREFILL, tokens, count, seq->length, .want = want};
    span.logits = logits;
    return qw_backend_run_span(backend, span, err);
}

qw_status qw_backend_decode(qw_backend *backend, qw_seq *seq, qw_token token, float *logits,
                            qw_error *err) {
    qw_span span = {seq, QW_DECODE, &token, 1, seq->length, .want = QW_LOGITS_LAST};
    span.logits = logits;
    return qw_backend_run_span(backend, span, err);
}
