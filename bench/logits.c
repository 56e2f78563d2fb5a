/* A model's logits for given tokens, for comparisons made elsewhere. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/one_seq.h"
#include "tool.h"

static const char USAGE[] =
    "Usage: bench_logits MODEL [FLAGS] < TOKENS > LOGITS\n\n"
    "Reads windows of int32 ids, each a sequence of its own. Writes the bytes of the weights as a\n"
    "uint64, and then float32 logits for every token.\n";

typedef struct {
    size_t window, decode;
} counts;

static const qw_flag FLAGS[] = {
    {"window", QW_FLAG_COUNT, offsetof(counts, window), "TOKENS", "in a window (512)", 1, 1e5},
    {"decode", QW_FLAG_COUNT, offsetof(counts, decode), "TOKENS",
     "at a window's end that are decoded one at a time (0)", 0, 1e5},
    {0},
};

static qw_status score(qw_backend *b, qw_seq *seq, const qw_token *tokens, counts n, float *logits,
                       qw_error *err) {
    size_t vocab = b->shape->vocab;
    for (size_t i = 0; i < n.window; i++)
        if ((size_t)tokens[i] >= vocab)
            return QW_FAIL(err, QW_INVALID, "there is no token %d", (int)tokens[i]);
    size_t prompt = n.window - qw_min(n.decode, n.window);
    b->ops->set_length(b, seq, 0);
    if (prompt > 0) QW_TRY(qw_backend_prefill(b, seq, tokens, prompt, QW_LOGITS_ALL, logits, err));
    for (size_t i = prompt; i < n.window; i++)
        QW_TRY(qw_backend_decode(b, seq, tokens[i], logits + i * vocab, err));
    if (fwrite(logits, vocab * sizeof *logits, n.window, stdout) == n.window) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "the logits could not be written");
}

static qw_status score_windows(qw_runtime *runtime, const void *fields, qw_error *err) {
    const counts *n = fields;
    size_t window = n->window;
    qw_backend *b = runtime->setup.backend;
    qw_seq *seq = NULL;
    QW_TRY(b->ops->open_seq(b, &seq, err));
    uint64_t bytes = runtime->setup.weights->bytes;
    fwrite(&bytes, sizeof bytes, 1, stdout);
    qw_token *tokens = qw_alloc(window, sizeof *tokens);
    float *logits = qw_alloc(window * b->shape->vocab, sizeof *logits);
    qw_status st = QW_OK;
    while (st == QW_OK && fread(tokens, sizeof *tokens, window, stdin) == window)
        st = score(b, seq, tokens, *n, logits, err);
    b->ops->close_seq(b, seq);
    free(logits);
    free(tokens);
    return st;
}

int main(int argc, char **argv) {
    return qw_tool_main(USAGE, FLAGS, &(counts){.window = 512}, score_windows, argv);
}
