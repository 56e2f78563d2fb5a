#include "grammar/string_lexer.h"

enum { FIRST_LOW_SURROGATE = 0xdc00 };

static bool begin_character(qw_string_lexer *l, uint8_t byte) {
    l->code = byte;
    if (byte == '\\') l->state = QW_LEX_ESCAPE;
    if (byte < 0x80) return byte >= 0x20;
    l->state = QW_LEX_UTF8;
    l->missing = byte >= 0xf0 ? 3 : byte >= 0xe0 ? 2 : 1;
    l->code &= 0x3fU >> l->missing;
    /* These leave out overlong forms, surrogates and what lies beyond Unicode. */
    l->low = byte == 0xe0 ? 0xa0 : byte == 0xf0 ? 0x90 : 0x80;
    l->high = byte == 0xed ? 0x9f : byte == 0xf4 ? 0x8f : 0xbf;
    return byte >= 0xc2 && byte <= 0xf4;
}

static bool take_continuation(qw_string_lexer *l, uint8_t byte) {
    if (byte < l->low || byte > l->high) return false;
    l->code = l->code << 6 | (byte & 0x3fU);
    l->low = 0x80;
    l->high = 0xbf;
    if (--l->missing == 0) l->state = QW_LEX_BETWEEN;
    return true;
}

static bool take_escape(qw_string_lexer *l, uint8_t byte) {
    static const char LETTERS[] = "\"\\/bfnrt";
    static const char MEANINGS[] = "\"\\/\b\f\n\r\t";
    const char *letter = byte ? strchr(LETTERS, byte) : NULL;
    l->code = letter ? (uint32_t)MEANINGS[letter - LETTERS] : 0;
    l->state = letter ? QW_LEX_BETWEEN : QW_LEX_HEX;
    l->missing = 4;
    return letter || byte == 'u';
}

static bool take_hex(qw_string_lexer *l, uint8_t byte) {
    uint32_t digit = qw_hex_digit(byte);
    if (digit == 16) return false;
    l->code = l->code << 4 | digit;
    l->missing--;
    bool is_second = l->state == QW_LEX_PAIR_HEX;
    if (l->missing == 3) return !is_second || digit == 0xd;
    if (l->missing == 2) return is_second == (l->code >= 0xdc && l->code <= 0xdf);
    if (l->missing == 1) return true;
    l->state = QW_LEX_BETWEEN;
    if (is_second) {
        l->code = qw_join_surrogates(l->high_surrogate, l->code);
    } else if (l->code >= QW_FIRST_SURROGATE && l->code < FIRST_LOW_SURROGATE) {
        *l = (qw_string_lexer){0, (uint16_t)l->code, QW_LEX_PAIR_BACKSLASH, 4};
    }
    return true;
}

bool qw_lexer_take(qw_string_lexer *l, uint8_t byte) {
    switch (l->state) {
    case QW_LEX_BETWEEN: return begin_character(l, byte);
    case QW_LEX_UTF8: return take_continuation(l, byte);
    case QW_LEX_ESCAPE: return take_escape(l, byte);
    case QW_LEX_PAIR_BACKSLASH: l->state = QW_LEX_PAIR_U; return byte == '\\';
    case QW_LEX_PAIR_U: l->state = QW_LEX_PAIR_HEX; return byte == 'u';
    default: return take_hex(l, byte);
    }
}

size_t qw_lexer_pending(const qw_string_lexer *l, bool short_escapes, qw_char_range *out) {
    static const qw_char_range SHORT[] = {{'\b', '\n'}, {'\f', '\r'}, {'"', '"'}, {'\\', '\\'}};
    if (l->state == QW_LEX_ESCAPE) {
        out[0] = (qw_char_range){0, QW_LAST_CODE_POINT};
        if (short_escapes) memcpy(out, SHORT, sizeof SHORT);
        return short_escapes ? QW_COUNT(SHORT) : 1;
    }
    if (l->state == QW_LEX_UTF8) {
        unsigned shift = 6 * (l->missing - 1U);
        out[0] = (qw_char_range){(l->code << 6 | (l->low & 0x3fU)) << shift,
                                 (((l->code << 6 | (l->high & 0x3fU)) + 1) << shift) - 1};
        return 1;
    }
    size_t low = (size_t)l->code << 4 * l->missing;
    size_t high = low + ((size_t)1 << 4 * l->missing) - 1;
    if (l->state != QW_LEX_HEX) {
        uint32_t first = (uint32_t)qw_max(low, FIRST_LOW_SURROGATE);
        uint32_t last = (uint32_t)qw_min(high, QW_LAST_SURROGATE);
        out[0] = (qw_char_range){qw_join_surrogates(l->high_surrogate, first),
                                 qw_join_surrogates(l->high_surrogate, last)};
        return 1;
    }
    out[0] = (qw_char_range){(uint32_t)low, (uint32_t)high};
    uint32_t first = (uint32_t)qw_max(low, QW_FIRST_SURROGATE);
    uint32_t last = (uint32_t)qw_min(high, FIRST_LOW_SURROGATE - 1);
    out[1] = (qw_char_range){qw_join_surrogates(first, FIRST_LOW_SURROGATE),
                             qw_join_surrogates(last, QW_LAST_SURROGATE)};
    return first <= last ? 2 : 1;
}
