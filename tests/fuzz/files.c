/* A model's files. The input is one file, or its header, among others that are sound. */
#include <stdlib.h>
#include <unistd.h>

#include "backend/one_seq.h"
#include "base/file.h"
#include "fuzz.h"

#define FILE_BYTES (4 * QW_MIB) /* Zeros follow a header up to this size. */

static char *path_of(const char *target, const char *name) {
    assert(qw_env("QWARM_FUZZ_FOLDER"));
    return qw_format("%s/%s/model/%s", qw_env("QWARM_FUZZ_FOLDER"), target, name);
}

static void load_and_run(const qw_model_files *files) {
    qw_weights *weights = NULL;
    qw_pool *pool = NULL;
    qw_backend *b = NULL;
    qw_error err;
    qw_status st = qw_weights_plan(&files->shape, files->source, QW_QUANTIZE_NONE, &weights, &err);
    if (st == QW_OK && qw_weights_plan_mtp(weights, files->source, &err) != QW_OK)
        assert(!weights->has_mtp);
    if (st == QW_OK) st = qw_pool_create(1, &pool, &err);
    if (st == QW_OK)
        st = qw_weights_load(weights, files->source, NULL, pool, (qw_progress){0}, &err);
    if (st == QW_OK) st = qw_cpu_open(weights, pool, NULL, &b, &err);
    qw_seq *seq = NULL;
    if (st == QW_OK) st = b->ops->open_seq(b, &seq, &err);
    if (st == QW_OK)
        st = qw_backend_prefill(b, seq, (qw_token[]){0, 1}, 2, QW_LOGITS_NONE, NULL, &err);
    assert(st == QW_OK || err.message[0]);
    if (seq) b->ops->close_seq(b, seq);
    if (b) b->ops->close(b);
    qw_pool_destroy(pool);
    qw_weights_free(weights);
}

static void split_text(const qw_tokenizer *tokenizer) {
    qw_tokens ids = {0};
    qw_buf text = {0};
    qw_error err;
    qw_str sample =
        QW_STR("<|im_start|>the caf\xc3\xa9's 12 teeth\r\n\n  e\xcc\x81<think><|im_end|>");
    if (qw_tokenizer_encode(tokenizer, sample,
                            (qw_encoding){.parse_control = true, .max_tokens = 1000}, &ids,
                            &err) == QW_OK) {
        for (size_t i = 0; i < ids.count; i++)
            assert(qw_tokenizer_knows(tokenizer, (size_t)ids.items[i]));
        qw_tokenizer_decode(tokenizer, ids.items, ids.count, &text);
    }
    qw_buf_free(&text);
    free(ids.items);
}

static void try_file(const char *target, const char *name, qw_str bytes, size_t size) {
    char *path = path_of(target, name);
    char *folder = path_of(target, "");
    qw_error err;
    if (qw_file_write(path, bytes, &err) != QW_OK || truncate(path, (off_t)size) < 0) abort();
    qw_model_files files;
    if (qw_model_files_open(folder, NULL, (qw_progress){0}, &files, &err) == QW_OK) {
        split_text(files.tokenizer);
        if (strcmp(target, "tokenizer") != 0) load_and_run(&files);
    }
    qw_model_files_close(&files);
    free(folder);
    free(path);
}

void fuzz_safetensors(qw_str input) {
    qw_buf file = {0};
    qw_buf_append(&file, (qw_str){(const char *)&input.size, sizeof input.size});
    qw_buf_append(&file, input);
    try_file("safetensors", "model.safetensors", qw_buf_str(&file), FILE_BYTES);
    qw_buf_free(&file);
}

void fuzz_gguf(qw_str input) {
    try_file("gguf", "model.gguf", input, FILE_BYTES);
}

/* One object serves as all three files, whose keys differ. */
void fuzz_config(qw_str input) {
    static const char *const OTHERS[] = {"generation_config.json", "tokenizer_config.json"};
    for (size_t i = 0; i < QW_COUNT(OTHERS); i++) {
        char *path = path_of("config", OTHERS[i]);
        qw_error err;
        if (qw_file_write(path, input, &err) != QW_OK) abort();
        free(path);
    }
    try_file("config", "config.json", input, input.size);
}

void fuzz_manifest(qw_str input) {
    try_file("manifest", "ple-store.json", input, input.size);
}

void fuzz_tokenizer(qw_str input) {
    try_file("tokenizer", "tokenizer.json", input, input.size);
}
