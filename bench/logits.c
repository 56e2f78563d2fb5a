/* A model's logits for given tokens, for comparisons made elsewhere. */
#include <stdio.h>
#include <stdlib.h>

#include "tool.h"

static const char USAGE[] =
    "Usage: bench_logits MODEL [FLAGS] < TOKENS > LOGITS\n\n"
    "Reads windows of int32 ids, each a sequence of its own. Writes the bytes of the weights as a\n"
    "uint64, and then float32 logits for every token.\n";

static const qw_flag FLAGS[] = {
    {"window", QW_FLAG_COUNT, 0, "TOKENS", "in a window (512)", 1, 1e5},
    {0},
};

static qw_status score(qw_backend *b, const qw_token *tokens, size_t count, float *logits,
                       qw_error *err) {
    for (size_t i = 0; i < count; i++)
        if ((size_t)tokens[i] >= b->shape->vocab)
            return QW_FAIL(err, QW_INVALID, "there is no token %d", (int)tokens[i]);
    b->ops->cut(b, 0);
    b->ops->reset_state(b);
    QW_TRY(b->ops->reserve(b, count, err));
    QW_TRY(b->ops->forward(b, tokens, count, QW_LOGITS_ALL, logits, err));
    if (fwrite(logits, b->shape->vocab * sizeof *logits, count, stdout) == count) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "the logits could not be written");
}

static qw_status score_windows(qw_runtime *runtime, const void *fields, qw_error *err) {
    size_t window = *(const size_t *)fields;
    uint64_t bytes = runtime->setup.weights->bytes;
    fwrite(&bytes, sizeof bytes, 1, stdout);
    qw_token *tokens = qw_alloc(window, sizeof *tokens);
    float *logits = qw_alloc(window * runtime->setup.backend->shape->vocab, sizeof *logits);
    qw_status st = QW_OK;
    while (st == QW_OK && fread(tokens, sizeof *tokens, window, stdin) == window)
        st = score(runtime->setup.backend, tokens, window, logits, err);
    free(logits);
    free(tokens);
    return st;
}

int main(int argc, char **argv) {
    return qw_tool_main(USAGE, FLAGS, &(size_t){512}, score_windows, argv);
}
