/* Reads a tiktoken file, whose lines each hold a token's bytes in base64 and its rank. The file has
 * no pattern and no normaliser, so it gets Qwen's pattern and none. */
#include <stdlib.h>

#include "base/base64.h"
#include "base/file.h"
#include "base/utf8.h"
#include "model/shape.h"
#include "text/byte_level.h"
#include "text/tokenizer_files.h"

#define MAX_FILE_BYTES (64 * QW_MIB)
enum { MAX_TOKEN_BYTES = 1024 }; /* Finding a token's merges takes the square of its length. */

typedef struct {
    qw_token id;
    size_t offset, size; /* In `bytes`. */
} ranked_token;

typedef struct {
    QW_ARRAY(ranked_token) tokens;
    qw_buf bytes;
    size_t id_count; /* One more than the largest id. */
} rank_table;

static bool parse_id(qw_str digits, rank_table *table, qw_token *id) {
    size_t value = 0;
    for (size_t i = 0; i < digits.size; i++) {
        if (digits.data[i] < '0' || digits.data[i] > '9') return false;
        value = 10 * value + (size_t)(digits.data[i] - '0');
        if (value >= QW_MAX_VOCAB) return false;
    }
    *id = (qw_token)value;
    table->id_count = qw_max(table->id_count, value + 1);
    return digits.size > 0;
}

static bool parse_line(qw_str line, rank_table *table) {
    size_t space = qw_str_find(line, QW_STR(" "));
    ranked_token token = {.offset = table->bytes.size};
    if (space == QW_NOWHERE || !qw_base64_decode(qw_str_slice(line, 0, space), &table->bytes) ||
        !parse_id(qw_utf8_trim(qw_str_from(line, space)), table, &token.id))
        return false;
    token.size = table->bytes.size - token.offset;
    QW_PUSH(&table->tokens, token);
    return token.size > 0 && token.size <= MAX_TOKEN_BYTES;
}

static qw_status parse_ranks(qw_str text, rank_table *table, qw_error *err) {
    if (qw_utf8_valid_prefix(text) < text.size) return QW_FAIL(err, QW_INVALID, "it is not text");
    for (size_t number = 1; text.size > 0; number++) {
        size_t end = qw_min(qw_str_find(text, QW_STR("\n")), text.size - 1) + 1;
        qw_str line = qw_utf8_trim(qw_str_slice(text, 0, end));
        if (line.size > 0 && !parse_line(line, table))
            return QW_FAIL(
                err, QW_INVALID,
                "line %zu is not a token of 1 to %d bytes in base64, and a rank below %zu", number,
                MAX_TOKEN_BYTES, (size_t)QW_MAX_VOCAB);
        text = qw_str_from(text, end);
    }
    return table->tokens.count > 0 ? QW_OK : QW_FAIL(err, QW_INVALID, "the vocabulary is empty");
}

static qw_status fill_vocab(qw_vocab *vocab, rank_table *table, const qw_json *added,
                            qw_error *err) {
    qw_token id = 0;
    if (!qw_json_first(added).key)
        return QW_FAIL(
            err, QW_INVALID,
            "tokenizer_config.json has no 'added_tokens_decoder' to name its control tokens");
    for (qw_json_member m = qw_json_first(added); m.key; m = qw_json_next(m))
        if (!parse_id(qw_str_of(m.key), table, &id))
            return QW_FAIL(err, QW_INVALID, "'%.64s' in tokenizer_config.json is not a token's id",
                           m.key);
    qw_vocab_init(vocab, table->id_count, 0);
    for (qw_json_member m = qw_json_first(added); m.key; m = qw_json_next(m)) {
        parse_id(qw_str_of(m.key), table, &id);
        QW_TRY(qw_read_added_token(vocab, id, m.value, err));
    }
    for (size_t i = 0; i < table->tokens.count; i++) {
        ranked_token token = table->tokens.items[i];
        if (vocab->pieces[token.id].size > 0)
            return QW_FAIL(err, QW_INVALID, "id %d is used twice", token.id);
        qw_vocab_add(vocab, token.id, (qw_str){table->bytes.data + token.offset, token.size});
    }
    qw_vocab_merge_by_ids(vocab);
    return QW_OK;
}

qw_status qw_tokenizer_read_tiktoken(qw_tokenizer *tokenizer, const char *dir, const char *name,
                                     qw_error *err) {
    char *path = qw_format("%s/%s", dir, name);
    qw_buf text = {0};
    qw_json *config = NULL;
    rank_table table = {0};
    qw_status st = qw_file_read(path, MAX_FILE_BYTES, &text, err);
    if (st == QW_OK) st = qw_json_load(dir, "tokenizer_config.json", &config, err);
    if (st == QW_OK) {
        const qw_json *added = qw_json_get(config, "added_tokens_decoder");
        st = parse_ranks(qw_utf8_skip_bom(qw_buf_str(&text)), &table, err);
        if (st == QW_OK) st = fill_vocab(&tokenizer->vocab, &table, added, err);
        if (st != QW_OK) qw_error_prefix(err, "%s", path);
    }
    if (st == QW_OK) st = qw_tokenizer_add_splitter(tokenizer, QW_STR(QW_QWEN_PATTERN), err);
    free(table.tokens.items);
    qw_buf_free(&table.bytes);
    qw_json_free(config);
    qw_buf_free(&text);
    free(path);
    return st;
}
