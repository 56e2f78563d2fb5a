/* dump_guesses cpu|cuda|mlx MODEL ID...: feeds all ids but the last to that back end, and writes to
 * standard output the floats [3][vocab] from which the MTP layer guesses the tokens after the last.
 * QWARM_DRAFT_MODEL stands for --draft-model. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/one_seq.h"
#include "base/file.h"
#include "runtime/runtime.h"

enum { GUESSES = 3 };

static qw_status dump(qw_backend *b, char **words, qw_error *err) {
    qw_seq *seq = NULL;
    QW_TRY(b->ops->open_seq(b, &seq, err));
    qw_tokens ids = {0};
    for (; *words; words++) QW_PUSH(&ids, (qw_token)strtol(*words, NULL, 10));
    float *logits = qw_alloc(GUESSES * b->shape->vocab, sizeof *logits);
    assert(ids.count > 1);
    size_t fed = ids.count - 1;
    qw_token guessed[GUESSES];
    qw_guess guess = {seq,     ids.items[fed], .position = fed, .first_row = 1,
                      GUESSES, guessed,        logits};
    qw_status st = b->ops->reserve(b, seq, fed + GUESSES, err);
    if (st == QW_OK) st = qw_backend_prefill(b, seq, ids.items, fed, QW_LOGITS_NONE, NULL, err);
    if (st == QW_OK) st = b->ops->guess(b, &guess, 1, err);
    if (st == QW_OK) fwrite(logits, sizeof *logits, GUESSES * b->shape->vocab, stdout);
    b->ops->close_seq(b, seq);
    free(logits);
    free(ids.items);
    return st;
}

int main(int argc, char **argv) {
    if (argc < 5) return 2;
    qw_runtime_config config = qw_runtime_config_default();
    config.backend = strcmp(argv[1], "cuda") == 0  ? QW_BACKEND_CUDA
                     : strcmp(argv[1], "mlx") == 0 ? QW_BACKEND_MLX
                                                   : QW_BACKEND_CPU;
    config.draft = QW_DRAFT_MTP;
    config.draft_model = qw_env("QWARM_DRAFT_MODEL");
    config.quantize = QW_QUANTIZE_NONE;
    config.cache_disabled = true;
    qw_runtime runtime;
    qw_error err;
    qw_status st =
        qw_runtime_open(&runtime, argv[2], &config, (qw_observer){0}, (qw_progress){0}, &err);
    qw_runtime_stop(&runtime);
    if (st == QW_OK) st = dump(runtime.setup.backend, argv + 3, &err);
    if (st != QW_OK) fprintf(stderr, "%s\n", err.message);
    qw_runtime_close(&runtime);
    return st != QW_OK;
}
