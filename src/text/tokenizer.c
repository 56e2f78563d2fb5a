#include "text/tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

#include "text/bpe.h"
#include "text/nfc.h"

/* PCRE2's \s also takes U+180E, which Unicode and Oniguruma do not count as space. */
static qw_buf translate_pattern(qw_str pattern) {
    qw_buf out = {0};
    for (size_t i = 0; i < pattern.size; i++) {
        bool escape = pattern.data[i] == '\\' && i + 1 < pattern.size;
        if (escape && pattern.data[i + 1] == 's')
            qw_buf_puts(&out, "\\p{White_Space}");
        else if (escape && pattern.data[i + 1] == 'S')
            qw_buf_puts(&out, "\\P{White_Space}");
        else
            qw_buf_append(&out, qw_str_slice(pattern, i, i + 1 + escape));
        i += escape;
    }
    return out;
}

qw_status qw_tokenizer_add_splitter(qw_tokenizer *tokenizer, qw_str pattern, qw_error *err) {
    if (tokenizer->splitter_count == QW_MAX_SPLITTERS)
        return QW_FAIL(err, QW_UNSUPPORTED, "more than %d pre-tokenizers", QW_MAX_SPLITTERS);
    qw_buf translated = translate_pattern(pattern);
    int failure = 0;
    size_t offset = 0;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)qw_buf_str(&translated).data, translated.size,
                                     PCRE2_UTF | PCRE2_UCP, &failure, &offset, NULL);
    qw_buf_free(&translated);
    if (!code) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(failure, reason, sizeof reason);
        return QW_FAIL(err, QW_UNSUPPORTED, "cannot compile the pre-tokenizer's pattern: %s",
                       reason);
    }
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE); /* Without it, matching is only slower. */
    tokenizer->splitters[tokenizer->splitter_count++] = code;
    return QW_OK;
}

void qw_tokenizer_free(qw_tokenizer *tokenizer) {
    if (!tokenizer) return;
    for (size_t i = 0; i < tokenizer->splitter_count; i++) pcre2_code_free(tokenizer->splitters[i]);
    qw_vocab_free(&tokenizer->vocab);
    free(tokenizer);
}

typedef struct {
    const qw_tokenizer *tokenizer;
    qw_encoding how;
    qw_tokens *out;
    qw_error *err;
    qw_bpe bpe;
    qw_buf normalized;
    pcre2_match_data *match;
    pcre2_match_context *limits;
} encoder;

static qw_status check_length(const encoder *e) {
    if (e->out->count <= e->how.max_tokens) return QW_OK;
    return QW_FAIL(e->err, QW_OVERFLOW, "the text is longer than %zu tokens", e->how.max_tokens);
}

static qw_status split(encoder *e, size_t stage, qw_str text) {
    if (stage >= qw_min(e->tokenizer->splitter_count, QW_MAX_SPLITTERS)) {
        qw_bpe_encode(&e->bpe, text, e->how.max_tokens, e->out);
        return check_length(e);
    }
    for (size_t at = 0; at < text.size;) {
        /* Checking UTF-8 again at every match would take quadratic time. */
        int found = pcre2_match(e->tokenizer->splitters[stage], (PCRE2_SPTR)text.data, text.size,
                                at, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, e->match, e->limits);
        if (found == PCRE2_ERROR_NOMATCH) return split(e, stage + 1, qw_str_from(text, at));
        if (found < 0)
            return QW_FAIL(e->err, QW_INVALID, "the pre-tokenizer gave up on this text (%d)",
                           found);
        const size_t *span = pcre2_get_ovector_pointer(e->match);
        qw_str word = qw_str_slice(text, span[0], span[1]);
        qw_str gap = qw_str_slice(text, at, span[0]);
        at = span[1];
        if (gap.size > 0) QW_TRY(split(e, stage + 1, gap));
        QW_TRY(split(e, stage + 1, word));
    }
    return QW_OK;
}

static qw_status encode_plain(encoder *e, qw_str text) {
    return split(e, 0, e->tokenizer->nfc && !e->how.verbatim ? qw_nfc(text, &e->normalized) : text);
}

/* The longest control token that text starts with, or QW_NO_TOKEN. */
static qw_token control_at(const qw_vocab *vocab, qw_str text) {
    qw_token best = QW_NO_TOKEN;
    size_t best_size = 0;
    for (size_t i = 0; i < vocab->controls.count; i++) {
        qw_str piece = qw_vocab_piece(vocab, vocab->controls.items[i]);
        if (piece.size <= best_size || piece.size > text.size ||
            piece.data[piece.size - 1] != text.data[piece.size - 1] ||
            memcmp(piece.data, text.data, piece.size) != 0)
            continue;
        best = vocab->controls.items[i];
        best_size = piece.size;
    }
    return best;
}

size_t qw_tokenizer_find_control(const qw_tokenizer *tokenizer, qw_str text, qw_token *control) {
    for (size_t at = 0; at < text.size; at++) {
        if (!tokenizer->vocab.starts_control[(uint8_t)text.data[at]]) continue;
        *control = control_at(&tokenizer->vocab, qw_str_from(text, at));
        if (*control != QW_NO_TOKEN) return at;
    }
    return QW_NOWHERE;
}

static qw_status encode_with_controls(encoder *e, qw_str text) {
    for (;;) {
        qw_token control = QW_NO_TOKEN;
        size_t at = qw_tokenizer_find_control(e->tokenizer, text, &control);
        if (at == QW_NOWHERE) return encode_plain(e, text);
        QW_TRY(encode_plain(e, qw_str_slice(text, 0, at)));
        QW_PUSH(e->out, control);
        QW_TRY(check_length(e));
        text = qw_str_from(text, at + qw_vocab_piece(&e->tokenizer->vocab, control).size);
    }
}

qw_status qw_tokenizer_encode(const qw_tokenizer *tokenizer, qw_str text, qw_encoding how,
                              qw_tokens *out, qw_error *err) {
    encoder e = {.tokenizer = tokenizer,
                 .how = how,
                 .out = out,
                 .err = err,
                 .bpe = {.vocab = &tokenizer->vocab},
                 .match = pcre2_match_data_create(1, NULL),
                 .limits = pcre2_match_context_create(NULL)};
    qw_status st = QW_OK;
    if (e.match && e.limits) {
        /* Megabytes of spaces backtrack once per space, which the default limit forbids. */
        pcre2_set_match_limit(e.limits, UINT32_MAX);
        st = how.parse_control ? encode_with_controls(&e, text) : encode_plain(&e, text);
    } else {
        st = QW_FAIL(err, QW_NO_MEMORY, "no memory to tokenize");
    }
    pcre2_match_context_free(e.limits);
    pcre2_match_data_free(e.match);
    qw_buf_free(&e.normalized);
    qw_bpe_free(&e.bpe);
    return st;
}

void qw_tokenizer_decode(const qw_tokenizer *tokenizer, const qw_token *tokens, size_t count,
                         qw_buf *out) {
    for (size_t i = 0; i < count; i++)
        qw_buf_append(out, qw_vocab_piece(&tokenizer->vocab, tokens[i]));
}

qw_token qw_tokenizer_control(const qw_tokenizer *tokenizer, const char *text) {
    qw_token token = control_at(&tokenizer->vocab, qw_str_of(text));
    bool whole = token != QW_NO_TOKEN && qw_str_is(qw_vocab_piece(&tokenizer->vocab, token), text);
    return whole ? token : QW_NO_TOKEN;
}

qw_digest qw_tokenizer_digest(const qw_tokenizer *tokenizer) {
    qw_checksummer *sum = qw_checksummer_begin();
    for (size_t id = 0; id < tokenizer->vocab.size - tokenizer->unhashed_tokens; id++) {
        const qw_piece *piece = &tokenizer->vocab.pieces[id];
        uint32_t head[] = {piece->size, piece->control};
        qw_checksummer_add(sum, head, sizeof head);
        qw_checksummer_add(sum, tokenizer->vocab.text.data + piece->offset, piece->size);
    }
    return qw_checksummer_end(sum);
}
