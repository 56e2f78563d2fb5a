/* string_lexer.h: decodes the inside of a JSON string, a byte at a time. It takes only valid UTF-8
 * and valid escapes, with surrogates in pairs. */
#pragma once
#include "grammar/charset.h"

typedef enum {
    QW_LEX_BETWEEN, /* Between two characters. */
    QW_LEX_UTF8,
    QW_LEX_ESCAPE, /* After a backslash. */
    QW_LEX_HEX,
    QW_LEX_PAIR_BACKSLASH,
    QW_LEX_PAIR_U,
    QW_LEX_PAIR_HEX,
} qw_lexer_state;

/* Starts zeroed. */
typedef struct {
    uint32_t code; /* Between characters: the last one. Within one: its bits so far. */
    uint16_t high_surrogate;
    uint8_t state;
    uint8_t missing;   /* Continuation bytes or hex digits. */
    uint8_t low, high; /* The range of the next continuation byte. */
} qw_string_lexer;

/* Takes any byte but the closing quote. After false the lexer is of no further use. */
bool qw_lexer_take(qw_string_lexer *lexer, uint8_t byte);

enum { QW_MAX_PENDING_RANGES = 4 };

/* Within a character: writes the ranges of what it may become, and returns how many there are.
 * With `short_escapes`, a backslash is not followed by 'u' or '/'. */
size_t qw_lexer_pending(const qw_string_lexer *lexer, bool short_escapes, qw_char_range *out);

/* 16 if the byte is no digit. */
static inline uint32_t qw_hex_digit(uint8_t byte) {
    uint32_t digit = byte - (uint32_t)'0';
    uint32_t letter = (byte | 0x20U) - 'a';
    return digit < 10 ? digit : letter < 6 ? letter + 10 : 16;
}

static inline uint32_t qw_join_surrogates(uint32_t high, uint32_t low) {
    return 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
}
