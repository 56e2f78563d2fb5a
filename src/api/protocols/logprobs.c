#include "api/protocols/logprobs.h"

qw_status qw_read_logprobs(qw_generation_request *request, const qw_json *body, qw_error *err) {
    qw_generation *g = &request->generation;
    QW_TRY(qw_json_read_bool(body, "logprobs", &g->logprobs, err));
    QW_TRY(qw_json_read_size(body, "top_logprobs", 0, QW_MAX_TOP_LOGPROBS, &g->top_logprobs, err));
    g->logprobs |= g->top_logprobs > 0;
    return QW_OK;
}

/* Leaves the token's object open. */
static void begin_scored_token(qw_generation_request *request, qw_scored scored) {
    qw_buf *out = &request->out;
    qw_str piece = qw_vocab_piece(&request->runtime->tokenizer->vocab, scored.token);
    qw_json_begin_object(out, NULL);
    qw_json_put_size(out, "id", (size_t)scored.token);
    qw_json_put_float(out, "logprob", scored.value);
    qw_json_put_text(out, "token", piece);
    qw_json_put_bytes(out, "bytes", piece);
}

void qw_put_logprobs(qw_generation_request *request, const char *key, size_t *sent) {
    qw_buf *out = &request->out;
    qw_json_begin_array(out, key);
    for (; *sent < request->turn->samples.count; ++*sent) {
        const qw_sample *sample = &request->turn->samples.items[*sent];
        begin_scored_token(request, sample->chosen);
        qw_json_begin_array(out, "top_logprobs");
        for (size_t i = 0; i < sample->top_count; i++) {
            begin_scored_token(request, sample->top[i]);
            qw_json_end_object(out);
        }
        qw_json_end_array(out);
        qw_json_end_object(out);
    }
    qw_json_end_array(out);
}
