#include "runtime/model_files.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "chat/chat.h"
#include "chat/sampling.h"
#include "formats/config.h"
#include "formats/gguf.h"
#include "formats/safetensors.h"
#include "hub/hub.h"
#include "hub/local.h"
#include "model/random.h"

#define DEFAULT_MODEL "Qwen/Qwen3.5-0.8B"
#define FALLBACK_MODEL "HuggingFaceTB/SmolLM2-135M-Instruct"
#define RANDOM_PREFIX "random:"

static qw_status load_sampling(const char *dir, qw_sampling *sampling, qw_error *err) {
    qw_json *config = NULL;
    qw_status st = qw_json_load(dir, "generation_config.json", &config, err);
    if (st != QW_OK) return st == QW_NOT_FOUND ? QW_OK : st;
    st = qw_sampling_read(config, sampling, err);
    if (st != QW_OK) qw_error_prefix(err, "%s/generation_config.json", dir);
    qw_json_free(config);
    return st;
}

static qw_status open_safetensors(const char *dir, qw_model_files *f, qw_error *err) {
    f->weights_path = qw_strdup(dir);
    QW_TRY(qw_config_read(dir, &f->shape, err));
    QW_TRY(qw_safetensors_open(dir, f->mtp_path, &f->source, err));
    QW_TRY(qw_tokenizer_load(dir, &f->tokenizer, err));
    if (f->tokenizer->vocab.size > f->shape.vocab)
        return QW_FAIL(err, QW_CORRUPT,
                       "%s: the tokenizer has %zu tokens, and config.json a vocab_size of only %zu",
                       dir, f->tokenizer->vocab.size, f->shape.vocab);
    QW_TRY(qw_chat_check_tokenizer(f->tokenizer, err));
    QW_TRY(load_sampling(dir, &f->sampling, err));
    return qw_template_load(dir, f->shape.family == QW_FAMILY_QWEN, &f->template, err);
}

static qw_status read_gguf_sampling(const qw_gguf_header *h, qw_sampling *s, qw_error *err) {
    float top_k = NAN;
    QW_TRY(qw_gguf_read_float(h, "general.sampling.top_k", -1, 1e10, &top_k, err));
    if (!isnan(top_k)) s->top_k = top_k > 0 ? (size_t)top_k : 0; /* -1 also turns it off. */
    QW_TRY(qw_gguf_read_float(h, "general.sampling.temp", 0, 100, &s->temperature, err));
    QW_TRY(qw_gguf_read_float(h, "general.sampling.top_p", 0, 1, &s->top_p, err));
    QW_TRY(qw_gguf_read_float(h, "general.sampling.min_p", 0, 1, &s->min_p, err));
    return qw_gguf_read_float(h, "general.sampling.penalty_repeat", 0.01, 100,
                              &s->repetition_penalty, err);
}

static qw_status read_gguf_header(const qw_gguf_header *header, qw_model_files *f, qw_error *err) {
    QW_TRY(qw_tokenizer_from_gguf(header, &f->tokenizer, err));
    if (f->tokenizer->vocab.size > f->shape.vocab)
        return QW_FAIL(err, QW_CORRUPT, "the tokenizer has %zu tokens, and the embedding only %zu",
                       f->tokenizer->vocab.size, f->shape.vocab);
    QW_TRY(qw_chat_check_tokenizer(f->tokenizer, err));
    QW_TRY(read_gguf_sampling(header, &f->sampling, err));
    return qw_template_parse(qw_gguf_text(header, "tokenizer.chat_template"),
                             f->shape.family == QW_FAMILY_QWEN, &f->template, err);
}

static qw_status open_gguf(const char *path, qw_model_files *f, qw_error *err) {
    qw_gguf_header header;
    f->weights_path = qw_strdup(path);
    f->is_gguf = true;
    QW_TRY(qw_gguf_open(path, &f->shape, &f->source, &header, err));
    if (strcmp(path, f->name) != 0) qw_log("using %s", path);
    qw_status st = read_gguf_header(&header, f, err);
    if (st != QW_OK) qw_error_prefix(err, "%s", path);
    qw_gguf_header_free(&header);
    qw_heap_trim();
    return st;
}

/* Any plain file is read as GGUF, since Ollama's have no extension. */
static qw_status open_path(const char *path, qw_model_files *f, qw_error *err) {
    if (!qw_is_dir(path)) return open_gguf(path, f, err);
    qw_strings files = qw_paths_below(path);
    const char *name = qw_safetensors_among(&files) ? NULL : qw_paths_choose_gguf(&files, NULL);
    char *gguf = name ? qw_format("%s/%s", path, name) : NULL;
    qw_strings_free(&files);
    qw_status st = gguf ? open_gguf(gguf, f, err) : open_safetensors(path, f, err);
    free(gguf);
    return st;
}

static qw_status open_random(const char *shape, qw_model_files *f, qw_error *err) {
    f->is_random = true;
    QW_TRY(qw_random_model(shape, &f->shape, &f->source, err));
    QW_TRY(qw_tokenizer_random(&f->tokenizer, err));
    return qw_template_load(NULL, true, &f->template, err);
}

/* Downloads the model unless it is on this machine. A URL gives way to the model's short name. */
static qw_status fetch(const char *text, qw_model_files *f, qw_progress progress, qw_error *err) {
    qw_model_home home;
    f->path = qw_local_model_find(text, &home);
    if (f->path && home == QW_IN_OLLAMA) {
        f->name = text;
        return QW_OK;
    }
    qw_hub_name name;
    qw_status st = qw_hub_name_parse(text, &name, err);
    if (st == QW_NOT_FOUND)
        qw_error_set(err,
                     "'%s' is no folder or file, hub name (OWNER/NAME or OWNER/NAME:QUANT), hub "
                     "URL, name in 'qwarm list' or random:SHAPE",
                     text);
    if (st == QW_OK && !f->path) st = qw_hub_fetch(&name, false, progress, &f->path, err);
    if (st == QW_OK) f->name = f->hub_name = qw_hub_name_text(&name);
    qw_hub_name_free(&name);
    return st;
}

static qw_status fetch_default(qw_model_files *f, qw_progress progress, qw_error *err) {
    qw_status st = fetch(DEFAULT_MODEL, f, progress, err);
    if (st == QW_OK || st == QW_CANCELLED) return st;
    /* Without a network, the smaller model may still be in the cache. */
    qw_warn("%s; trying %s instead", err->message, FALLBACK_MODEL);
    return fetch(FALLBACK_MODEL, f, progress, err);
}

static qw_status fetch_mtp(const char *name, qw_progress progress, char **path, qw_error *err) {
    qw_model_files found = {0};
    qw_split_mtp kind;
    qw_status st = access(name, F_OK) == 0 ? QW_OK : fetch(name, &found, progress, err);
    *path = found.path ? found.path : qw_strdup(name);
    free(found.hub_name);
    if (st == QW_OK && !qw_is_dir(*path))
        st = QW_FAIL(err, QW_INVALID, "%s is not a folder of safetensors", *path);
    if (st == QW_OK) st = qw_config_read_split_mtp(*path, &kind, err);
    if (st != QW_OK) qw_error_prefix(err, "--draft-model");
    return st;
}

static qw_status open_named(const char *name, qw_progress progress, qw_model_files *out,
                            qw_error *err) {
    if (name && strncasecmp(name, RANDOM_PREFIX, strlen(RANDOM_PREFIX)) == 0)
        return open_random(name + strlen(RANDOM_PREFIX), out, err);
    if (name && access(name, F_OK) == 0) return open_path(name, out, err);
    QW_TRY(name ? fetch(name, out, progress, err) : fetch_default(out, progress, err));
    return open_path(out->path, out, err);
}

qw_status qw_model_files_open(const char *name, const char *draft_model, qw_progress progress,
                              qw_model_files *out, qw_error *err) {
    *out = (qw_model_files){.name = name, .sampling = QW_SAMPLING_UNSET};
    if (draft_model) QW_TRY(fetch_mtp(draft_model, progress, &out->mtp_path, err));
    QW_TRY(open_named(name, progress, out, err));
    if (!draft_model || !(out->is_gguf || out->is_random)) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED, "--draft-model needs a model in safetensors");
}

qw_status qw_model_files_check(const char *path, qw_error *err) {
    qw_shape shape;
    if (qw_is_dir(path)) return qw_config_read(path, &shape, err);
    qw_source *source = NULL;
    QW_TRY(qw_gguf_open(path, &shape, &source, NULL, err));
    source->close(source);
    return QW_OK;
}

qw_status qw_model_files_reopen(const qw_model_files *files, qw_model_files *out, qw_error *err) {
    *out = (qw_model_files){.name = files->name, .is_random = files->is_random};
    const char *path = files->weights_path;
    if (files->is_random)
        return qw_random_model(files->name + strlen(RANDOM_PREFIX), &out->shape, &out->source, err);
    if (!files->is_gguf) {
        QW_TRY(qw_config_read(path, &out->shape, err));
        return qw_safetensors_open(path, files->mtp_path, &out->source, err);
    }
    return qw_gguf_open(path, &out->shape, &out->source, NULL, err);
}

static qw_str spell_token(const void *tokenizer, qw_token token, bool *control) {
    const qw_vocab *vocab = &((const qw_tokenizer *)tokenizer)->vocab;
    *control = vocab->pieces[token].control;
    return qw_vocab_piece(vocab, token);
}

qw_spelling qw_model_files_spelling(const qw_model_files *files) {
    return (qw_spelling){spell_token, files->tokenizer, files->tokenizer->vocab.size};
}

void qw_model_files_close_weights(qw_model_files *files) {
    if (files->source) files->source->close(files->source);
    files->source = NULL;
    qw_heap_trim();
}

void qw_model_files_close(qw_model_files *files) {
    qw_model_files_close_weights(files);
    free(files->path);
    free(files->weights_path);
    free(files->mtp_path);
    free(files->hub_name);
    qw_tokenizer_free(files->tokenizer);
    qw_template_free(&files->template);
}
