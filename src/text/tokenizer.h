/* tokenizer.h: byte-level BPE, equal to Hugging Face's tokenizers. Thread-safe once loaded. */
#pragma once
#include "base/hash.h"
#include "text/vocab.h"

enum { QW_MAX_SPLITTERS = 4 };

typedef struct {
    qw_vocab vocab;
    bool nfc;
    /* Pre-tokenizer patterns, applied in order. Each splits at both ends of every match. */
    struct pcre2_real_code_8 *splitters[QW_MAX_SPLITTERS];
    size_t splitter_count;
    size_t unhashed_tokens; /* The last tokens, which qw_tokenizer_digest leaves out. */
} qw_tokenizer;

/* Reads the file in `dir` that qw_paths_choose_tokenizer picks. */
QW_MUST_USE qw_status qw_tokenizer_load(const char *dir, qw_tokenizer **out, qw_error *err);

struct qw_gguf_header;

/* The result does not refer to the header. */
QW_MUST_USE qw_status qw_tokenizer_from_gguf(const struct qw_gguf_header *header,
                                             qw_tokenizer **out, qw_error *err);

/* For random weights: Qwen's rules and control tokens over a small vocabulary. It has enough merges
 * that sampled tokens are often not the canonical ones for their text. */
QW_MUST_USE qw_status qw_tokenizer_random(qw_tokenizer **out, qw_error *err);
void qw_tokenizer_free(qw_tokenizer *tokenizer); /* Accepts NULL. */

/* For the loaders. The pattern is in Oniguruma's dialect, as tokenizer.json has it. */
QW_MUST_USE qw_status qw_tokenizer_add_splitter(qw_tokenizer *tokenizer, qw_str pattern,
                                                qw_error *err);

typedef struct {
    bool parse_control; /* Otherwise a control token's spelling is ordinary text. */
    bool verbatim;      /* Skip normalisation. */
    size_t max_tokens;  /* QW_OVERFLOW as soon as `out` holds more. */
} qw_encoding;

/* Appends the tokens of `text`, which must be valid UTF-8. */
QW_MUST_USE qw_status qw_tokenizer_encode(const qw_tokenizer *tokenizer, qw_str text,
                                          qw_encoding how, qw_tokens *out, qw_error *err);

/* Appends the tokens' bytes, which need not be whole characters. */
void qw_tokenizer_decode(const qw_tokenizer *tokenizer, const qw_token *tokens, size_t count,
                         qw_buf *out);

/* Whether the id has a token. A model's vocabulary may be padded beyond them. */
static inline bool qw_tokenizer_knows(const qw_tokenizer *tokenizer, size_t id) {
    return id < tokenizer->vocab.size && tokenizer->vocab.pieces[id].size > 0;
}

/* The control token with this spelling, or QW_NO_TOKEN. */
qw_token qw_tokenizer_control(const qw_tokenizer *tokenizer, const char *text);

/* Where the first control token is spelled in text, or QW_NOWHERE. */
size_t qw_tokenizer_find_control(const qw_tokenizer *tokenizer, qw_str text, qw_token *control);

/* A hash of every token's bytes. */
qw_digest qw_tokenizer_digest(const qw_tokenizer *tokenizer);
