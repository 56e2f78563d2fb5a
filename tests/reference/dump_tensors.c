/* dump_tensors MODEL...: loads each model as the server does, and writes to standard output
 *     "tensor NAME ROWS COLS\n" and that many floats, for every tensor, if there is one model;
 *     "digest HEX\n" or "error MESSAGE\n". */
#include <stdio.h>
#include <stdlib.h>

#include "model/weights.h"
#include "runtime/model_files.h"

static void dump(const qw_slot *slot) {
    const qw_tensor *tensor = &slot->tensor;
    printf("tensor %s %zu %zu\n", tensor->name, tensor->rows, tensor->cols);
    if (!slot->matrix) {
        fwrite(*slot->vector, sizeof(float), tensor->rows * tensor->cols, stdout);
        return;
    }
    float *values = qw_alloc(tensor->cols, sizeof *values);
    for (size_t row = 0; row < tensor->rows; row++) {
        qw_matrix_row(slot->matrix, row, values);
        fwrite(values, sizeof *values, tensor->cols, stdout);
    }
    free(values);
}

static void load(const char *model, qw_pool *pool, bool with_values) {
    qw_model_files files;
    qw_weights *weights = NULL;
    qw_error err;
    qw_status st = qw_model_files_open(model, NULL, (qw_progress){0}, &files, &err);
    if (st == QW_OK)
        st = qw_weights_plan(&files.shape, files.source, QW_QUANTIZE_NONE, &weights, &err);
    if (st == QW_OK)
        st = qw_weights_load(weights, files.source, NULL, pool, (qw_progress){0}, &err);
    if (st == QW_OK) {
        for (size_t i = 0; with_values && i < weights->slots.count; i++)
            dump(&weights->slots.items[i]);
        printf("digest %s\n", qw_digest_hex(files.source->digest(files.source)).text);
    } else {
        printf("error %.*s\n", (int)strcspn(err.message, "\n"), err.message);
    }
    qw_weights_free(weights);
    qw_model_files_close(&files);
}

int main(int argc, char **argv) {
    qw_pool *pool = NULL;
    qw_error err;
    if (qw_pool_create(argc == 2 ? 2 : 1, &pool, &err) != QW_OK) return 1;
    for (int i = 1; i < argc; i++) load(argv[i], pool, argc == 2);
    qw_pool_destroy(pool);
    return 0;
}
