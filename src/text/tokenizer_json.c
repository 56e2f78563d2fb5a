/* Reads Hugging Face's tokenizer.json, and refuses the features that would change the ids. */
#include <stdlib.h>

#include "model/shape.h"
#include "text/byte_level.h"
#include "text/tokenizer_files.h"

#define MAX_ID (QW_MAX_VOCAB - 1)

static qw_status raise_size(const qw_json *id, size_t *size, qw_error *err) {
    size_t value = 0;
    if (!qw_json_as_size(id, MAX_ID, &value))
        return QW_FAIL(err, QW_INVALID, "a token's id is not a whole number up to %zu", MAX_ID);
    *size = qw_max(*size, value + 1);
    return QW_OK;
}

static qw_status count_ids(const qw_json *pieces, const qw_json *added, size_t *size,
                           qw_error *err) {
    for (qw_json_member m = qw_json_first(pieces); m.key; m = qw_json_next(m))
        QW_TRY(raise_size(m.value, size, err));
    if (*size == 0) return QW_FAIL(err, QW_INVALID, "the vocabulary is empty");
    for (size_t i = 0; i < qw_json_length(added); i++)
        QW_TRY(raise_size(qw_json_get(qw_json_at(added, i), "id"), size, err));
    return QW_OK;
}

qw_status qw_read_added_token(qw_vocab *vocab, qw_token id, const qw_json *token, qw_error *err) {
    qw_str text = qw_json_get_text(token, "content");
    if (text.size == 0) return QW_FAIL(err, QW_INVALID, "added token %d is empty", id);
    if (qw_json_is_true(qw_json_get(token, "lstrip")) ||
        qw_json_is_true(qw_json_get(token, "rstrip")) ||
        qw_json_is_true(qw_json_get(token, "single_word")))
        return QW_FAIL(
            err, QW_UNSUPPORTED,
            "added token '%.64s' uses lstrip, rstrip or single_word, which are unsupported",
            text.data);
    qw_vocab_add_control(vocab, id, text);
    return QW_OK;
}

static qw_status read_controls(qw_vocab *vocab, const qw_json *added, qw_error *err) {
    for (size_t i = 0; i < qw_json_length(added); i++) {
        const qw_json *token = qw_json_at(added, i);
        QW_TRY(
            qw_read_added_token(vocab, json_object_get_int(qw_json_get(token, "id")), token, err));
    }
    return QW_OK;
}

static qw_status read_pieces(qw_vocab *vocab, const qw_json *pieces, qw_buf *bytes, qw_error *err) {
    for (qw_json_member m = qw_json_first(pieces); m.key; m = qw_json_next(m)) {
        qw_token id = json_object_get_int(m.value);
        if (vocab->pieces[id].control) continue;
        if (vocab->pieces[id].size > 0) return QW_FAIL(err, QW_INVALID, "id %d is used twice", id);
        if (!qw_byte_level_add(vocab, id, qw_str_of(m.key), bytes))
            return QW_FAIL(err, QW_UNSUPPORTED, "token %d is not byte-level", id);
    }
    return QW_OK;
}

/* A merge is "left right" or ["left", "right"]. */
static qw_status read_merges(qw_vocab *vocab, const qw_json *merges, qw_buf *bytes, qw_error *err) {
    for (size_t i = 0; i < qw_json_length(merges); i++) {
        const qw_json *merge = qw_json_at(merges, i);
        qw_str left = qw_json_text(qw_json_at(merge, 0));
        qw_str right = qw_json_text(qw_json_at(merge, 1));
        size_t space = qw_str_find(qw_json_text(merge), QW_STR(" "));
        if (space != QW_NOWHERE) {
            left = qw_str_slice(qw_json_text(merge), 0, space);
            right = qw_str_from(qw_json_text(merge), space + 1);
        }
        if (!qw_byte_level_merge(vocab, left, right, bytes))
            return QW_FAIL(err, QW_INVALID, "merge %zu names a token that the vocabulary lacks", i);
    }
    return QW_OK;
}

static qw_status read_model(qw_vocab *vocab, const qw_json *root, qw_error *err) {
    const qw_json *model = qw_json_get(root, "model");
    const qw_json *pieces = qw_json_get(model, "vocab");
    const qw_json *merges = qw_json_get(model, "merges");
    const qw_json *added = qw_json_get(root, "added_tokens");
    if (!qw_json_is_array(merges) || qw_json_is_true(qw_json_get(model, "ignore_merges")) ||
        qw_json_get_text(model, "continuing_subword_prefix").size > 0 ||
        qw_json_get_text(model, "end_of_word_suffix").size > 0)
        return QW_FAIL(err, QW_UNSUPPORTED, "the model is not a plain byte-level BPE");
    size_t size = 0;
    QW_TRY(count_ids(pieces, added, &size, err));
    qw_vocab_init(vocab, size, qw_json_length(merges));
    qw_buf bytes = {0};
    qw_status st = read_controls(vocab, added, err);
    if (st == QW_OK) st = read_pieces(vocab, pieces, &bytes, err);
    if (st == QW_OK) st = read_merges(vocab, merges, &bytes, err);
    qw_buf_free(&bytes);
    return st;
}

static qw_status read_normalizer(qw_tokenizer *tokenizer, const qw_json *step, qw_error *err) {
    qw_str type = qw_json_get_text(step, "type");
    if (qw_str_is(type, "NFC"))
        tokenizer->nfc = true;
    else if (step && !qw_str_is(type, "Sequence"))
        return QW_FAIL(err, QW_UNSUPPORTED, "unsupported normalizer '%.64s'", type.data);
    const qw_json *steps = qw_json_get(step, "normalizers");
    for (size_t i = 0; i < qw_json_length(steps); i++)
        QW_TRY(read_normalizer(tokenizer, qw_json_at(steps, i), err));
    return QW_OK;
}

static qw_status read_splitter(qw_tokenizer *tokenizer, const qw_json *step, qw_error *err) {
    qw_str type = qw_json_get_text(step, "type");
    if (qw_str_is(type, "Sequence")) {
        const qw_json *steps = qw_json_get(step, "pretokenizers");
        for (size_t i = 0; i < qw_json_length(steps); i++)
            QW_TRY(read_splitter(tokenizer, qw_json_at(steps, i), err));
        return QW_OK;
    }
    if (qw_str_is(type, "Digits")) {
        bool single = qw_json_is_true(qw_json_get(step, "individual_digits"));
        return qw_tokenizer_add_splitter(tokenizer, single ? QW_STR("\\p{N}") : QW_STR("\\p{N}+"),
                                         err);
    }
    if (qw_str_is(type, "ByteLevel") && !qw_json_is_true(qw_json_get(step, "add_prefix_space"))) {
        bool splits = true;
        QW_TRY(qw_json_read_bool(step, "use_regex", &splits, err));
        return splits ? qw_tokenizer_add_splitter(tokenizer, QW_STR(QW_GPT2_PATTERN), err) : QW_OK;
    }
    qw_str pattern = qw_json_get_text(qw_json_get(step, "pattern"), "Regex");
    if (qw_str_is(type, "Split") && pattern.size > 0 &&
        qw_str_is(qw_json_get_text(step, "behavior"), "Isolated"))
        return qw_tokenizer_add_splitter(tokenizer, pattern, err);
    return QW_FAIL(err, QW_UNSUPPORTED, "unsupported pre-tokenizer '%.64s'", type.data);
}

qw_status qw_tokenizer_read_json(qw_tokenizer *tokenizer, const char *dir, const char *name,
                                 qw_error *err) {
    qw_json *root = NULL;
    QW_TRY(qw_json_load(dir, name, &root, err));
    qw_status st = read_normalizer(tokenizer, qw_json_get(root, "normalizer"), err);
    if (st == QW_OK) st = read_splitter(tokenizer, qw_json_get(root, "pre_tokenizer"), err);
    if (st == QW_OK) st = read_model(&tokenizer->vocab, root, err);
    qw_json_free(root);
    if (st != QW_OK) qw_error_prefix(err, "%s/%s", dir, name);
    return st;
}
