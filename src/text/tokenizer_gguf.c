/* Reads the tokenizer in a GGUF file's header. */
#include "base/utf8.h"
#include "formats/gguf_header.h"
#include "model/shape.h"
#include "text/byte_level.h"
#include "text/tokenizer.h"

enum { TYPE_NORMAL = 1, TYPE_UNUSED = 5 };
/* Bounded, because the search for control tokens is linear in their number. */
enum { MAX_CONTROLS = 16384 };

#define QWEN2_PATTERN                                                                              \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|"                           \
    " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* GGUF gives a name for the pre-tokenizer. Only recent files say whether to normalise; for the
 * others, `nfc` is what the model's tokenizer.json does. */
static const struct {
    const char *name;
    bool nfc;
    const char *patterns[2];
} RULES[] = {
    {"qwen35", true, {QW_QWEN_PATTERN}},
    {"qwen2", true, {QWEN2_PATTERN}},
    {"smollm", false, {"\\p{N}", QW_GPT2_PATTERN}},
    {"gpt-2", false, {QW_GPT2_PATTERN}},
};

static qw_status read_rules(qw_tokenizer *tokenizer, const qw_gguf_header *header, qw_error *err) {
    qw_str model = qw_gguf_text(header, "tokenizer.ggml.model");
    qw_str name = qw_gguf_text(header, "tokenizer.ggml.pre");
    if (!qw_str_is(model, "gpt2"))
        return QW_FAIL(err, QW_UNSUPPORTED, "unsupported tokenizer '%.*s'; qwarm reads gpt2",
                       QW_GGUF_QUOTE(model));
    for (size_t i = 0; i < QW_COUNT(RULES); i++) {
        if (!qw_str_is(name, RULES[i].name)) continue;
        size_t nfc = RULES[i].nfc;
        QW_TRY(qw_gguf_read_size(header, "tokenizer.ggml.normalizer.nfc", 0, 1, &nfc, err));
        tokenizer->nfc = nfc;
        for (size_t p = 0; p < QW_COUNT(RULES[i].patterns) && RULES[i].patterns[p]; p++)
            QW_TRY(qw_tokenizer_add_splitter(tokenizer, qw_str_of(RULES[i].patterns[p]), err));
        return QW_OK;
    }
    return QW_FAIL(err, QW_UNSUPPORTED, "unsupported pre-tokenizer '%.*s'", QW_GGUF_QUOTE(name));
}

/* Converters fill the vocabulary up with "[PAD7]", and not all of them mark it as unused. */
static bool is_padding(double type, qw_str text) {
    return type == (double)TYPE_UNUSED ||
           (type != (double)TYPE_NORMAL && qw_str_starts(text, "[PAD") &&
            text.size > strlen("[PAD]") && text.data[4] >= '0' && text.data[4] <= '9' &&
            qw_str_ends(text, "]"));
}

static qw_status read_tokens(qw_vocab *vocab, const qw_gguf_header *header, qw_gguf_strings tokens,
                             qw_buf *scratch, qw_error *err) {
    const qw_gguf_value *types = qw_gguf_get(header, "tokenizer.ggml.token_type");
    if (!types || types->count != tokens.left)
        return QW_FAIL(err, QW_INVALID, "'tokenizer.ggml.token_type' must list all %zu tokens",
                       tokens.left);
    size_t used = 0;
    for (size_t id = 0; tokens.left > 0; id++) {
        qw_str text = qw_gguf_next_string(&tokens);
        double type = qw_gguf_number(header, types, id);
        if (is_padding(type, text)) continue;
        used = id + 1;
        if (type == (double)TYPE_NORMAL) {
            if (!qw_byte_level_add(vocab, (qw_token)id, text, scratch))
                return QW_FAIL(err, QW_UNSUPPORTED, "token %zu is not byte-level", id);
        } else if (text.size == 0 || qw_utf8_valid_prefix(text) < text.size) {
            return QW_FAIL(err, QW_INVALID, "added token %zu is empty or not UTF-8", id);
        } else if (vocab->controls.count == MAX_CONTROLS) {
            return QW_FAIL(err, QW_UNSUPPORTED, "more than %d added tokens", MAX_CONTROLS);
        } else {
            qw_vocab_add_control(vocab, (qw_token)id, text);
        }
    }
    vocab->size = used;
    return QW_OK;
}

/* A merge is "left right". */
static qw_status read_merges(qw_vocab *vocab, qw_gguf_strings merges, qw_buf *scratch,
                             qw_error *err) {
    for (size_t i = 0; merges.left > 0; i++) {
        qw_str merge = qw_gguf_next_string(&merges);
        size_t space = qw_str_find(merge, QW_STR(" "));
        if (space == QW_NOWHERE || !qw_byte_level_merge(vocab, qw_str_slice(merge, 0, space),
                                                        qw_str_from(merge, space + 1), scratch))
            return QW_FAIL(err, QW_INVALID, "merge %zu names a token that the vocabulary lacks", i);
    }
    return QW_OK;
}

static qw_status read_vocab(qw_vocab *vocab, const qw_gguf_header *header, qw_error *err) {
    qw_gguf_strings tokens = qw_gguf_strings_of(header, "tokenizer.ggml.tokens");
    qw_gguf_strings merges = qw_gguf_strings_of(header, "tokenizer.ggml.merges");
    if (tokens.left == 0 || tokens.left > QW_MAX_VOCAB || !merges.next ||
        merges.left > QW_MAX_VOCAB)
        return QW_FAIL(err, QW_INVALID,
                       "'tokenizer.ggml.tokens' and '.merges' must be lists of up to %zu strings",
                       QW_MAX_VOCAB);
    qw_vocab_init(vocab, tokens.left, merges.left);
    qw_buf scratch = {0};
    qw_status st = read_tokens(vocab, header, tokens, &scratch, err);
    if (st == QW_OK) st = read_merges(vocab, merges, &scratch, err);
    qw_buf_free(&scratch);
    return st;
}

qw_status qw_tokenizer_from_gguf(const qw_gguf_header *header, qw_tokenizer **out, qw_error *err) {
    qw_tokenizer *tokenizer = qw_alloc(1, sizeof *tokenizer);
    qw_status st = read_rules(tokenizer, header, err);
    if (st == QW_OK) st = read_vocab(&tokenizer->vocab, header, err);
    *out = st == QW_OK ? tokenizer : NULL;
    if (st != QW_OK) qw_tokenizer_free(tokenizer);
    return st;
}
