#include "cli/model_files.h"

#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "chat/chat.h"
#include "model/config.h"
#include "model/hub.h"
#include "model/random.h"
#include "model/safetensors.h"

#define DEFAULT_MODEL "Qwen/Qwen3.5-0.8B"
#define FALLBACK_MODEL "HuggingFaceTB/SmolLM2-135M-Instruct"
#define RANDOM_PREFIX "random:"

const char *qw_best_model(size_t memory_bytes) {
    /* The weights and 64,000 tokens take at most two thirds of these. */
    static const struct {
        size_t gib;
        const char *name;
    } MODELS[] = {{30, "Qwen/Qwen3.6-27B"},
                  {12, "Qwen/Qwen3.5-9B"},
                  {7, "Qwen/Qwen3.5-4B"},
                  {5, "Qwen/Qwen3.5-2B"}};
    for (size_t i = 0; i < QW_COUNT(MODELS); i++)
        if (memory_bytes >= MODELS[i].gib * QW_GIB) return MODELS[i].name;
    return DEFAULT_MODEL;
}

/* Where the files say nothing: for Qwen, what its makers recommend for code. */
static qw_sampling family_sampling(qw_family family) {
    bool qwen = family == QW_FAMILY_QWEN;
    return (qw_sampling){.repetition_penalty = 1,
                         .temperature = 0.6F,
                         .top_k = qwen ? 20 : 0,
                         .top_p = qwen ? 0.95F : 1};
}

static qw_status read_sampling(const qw_json *config, qw_sampling *s, qw_error *err) {
    QW_TRY(qw_json_read_float(config, "temperature", 0, 100, &s->temperature, err));
    QW_TRY(qw_json_read_float(config, "top_p", 0, 1, &s->top_p, err));
    QW_TRY(qw_json_read_float(config, "min_p", 0, 1, &s->min_p, err));
    QW_TRY(
        qw_json_read_float(config, "repetition_penalty", 0.01, 100, &s->repetition_penalty, err));
    QW_TRY(qw_json_read_float(config, "presence_penalty", -100, 100, &s->presence_penalty, err));
    return qw_json_read_size(config, "top_k", 0, SIZE_MAX, &s->top_k, err);
}

static qw_status load_sampling(const char *dir, qw_sampling *sampling, qw_error *err) {
    qw_json *config = NULL;
    qw_status st = qw_json_load(dir, "generation_config.json", &config, err);
    if (st != QW_OK) return st == QW_NOT_FOUND ? QW_OK : st;
    st = read_sampling(config, sampling, err);
    if (st != QW_OK) qw_error_prefix(err, "%s/generation_config.json", dir);
    qw_json_free(config);
    return st;
}

static qw_status open_folder(const char *dir, qw_model_files *f, qw_error *err) {
    QW_TRY(qw_config_read(dir, &f->shape, err));
    QW_TRY(qw_safetensors_open(dir, &f->source, err));
    QW_TRY(qw_tokenizer_load(dir, &f->tokenizer, err));
    if (f->tokenizer->vocab.size > f->shape.vocab)
        return QW_FAIL(
            err, QW_CORRUPT,
            "%s: tokenizer.json has %zu tokens, and config.json a vocab_size of only %zu", dir,
            f->tokenizer->vocab.size, f->shape.vocab);
    QW_TRY(qw_chat_check_tokenizer(f->tokenizer, err));
    f->sampling = family_sampling(f->shape.family);
    QW_TRY(load_sampling(dir, &f->sampling, err));
    return qw_template_load(dir, f->shape.family == QW_FAMILY_QWEN, &f->template, err);
}

static qw_status open_random(const char *shape, qw_model_files *f, qw_error *err) {
    QW_TRY(qw_random_model(shape, &f->shape, &f->source, err));
    f->sampling = family_sampling(f->shape.family);
    QW_TRY(qw_tokenizer_random(&f->tokenizer, err));
    return qw_template_load(NULL, true, &f->template, err);
}

static qw_status fetch(qw_model_files *f, qw_progress progress, char **dir, qw_error *err) {
    if (f->name) return qw_hub_fetch(f->name, false, progress, dir, err);
    f->name = DEFAULT_MODEL;
    qw_status st = qw_hub_fetch(f->name, false, progress, dir, err);
    if (st == QW_OK || st == QW_CANCELLED) return st;
    /* Without a network, the smaller model may still be in the cache. */
    qw_warn("%s; trying %s instead", err->message, FALLBACK_MODEL);
    f->name = FALLBACK_MODEL;
    return qw_hub_fetch(f->name, false, progress, dir, err);
}

qw_status qw_model_files_open(const char *name, qw_progress progress, qw_model_files *out,
                              qw_error *err) {
    *out = (qw_model_files){.name = name};
    if (name && strncasecmp(name, RANDOM_PREFIX, strlen(RANDOM_PREFIX)) == 0)
        return open_random(name + strlen(RANDOM_PREFIX), out, err);
    if (name && qw_is_dir(name)) return open_folder(name, out, err);
    if (name && access(name, F_OK) == 0)
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "%s is a file; give the folder that holds config.json and safetensors",
                       name);
    if (name && !qw_hub_is_name(name))
        return QW_FAIL(err, QW_NOT_FOUND,
                       "'%s' is no folder, no hub name (OWNER/NAME) and no random:SHAPE", name);
    char *dir = NULL;
    qw_status st = fetch(out, progress, &dir, err);
    if (st == QW_OK) st = open_folder(dir, out, err);
    free(dir);
    return st;
}

void qw_model_files_close(qw_model_files *files) {
    if (files->source) files->source->close(files->source);
    qw_tokenizer_free(files->tokenizer);
    qw_template_free(&files->template);
}
