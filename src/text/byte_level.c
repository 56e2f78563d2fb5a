#include "text/byte_level.h"

/* A byte is spelled as itself if it is visible, and otherwise as the next code from U+0100 on.
 * Returns the byte, or -1. */
static int byte_of(unsigned code) {
    if ((code > 0x20 && code < 0x7f) || (code > 0xa0 && code < 0x100 && code != 0xad))
        return (int)code;
    if (code >= 0x100 && code <= 0x120) return (int)code - 0x100;
    if (code > 0x120 && code <= 0x142) return (int)code - 0x121 + 0x7f;
    return code == 0x143 ? 0xad : -1;
}

static bool append_bytes(qw_buf *out, qw_str spelling) {
    for (size_t i = 0; i < spelling.size; i++) {
        unsigned code = (uint8_t)spelling.data[i];
        if (code >= 0x80) {
            unsigned next = ++i < spelling.size ? (uint8_t)spelling.data[i] : 0;
            if (code < 0xc2 || code >= 0xe0 || (next & 0xc0) != 0x80) return false;
            code = (code & 0x1f) << 6 | (next & 0x3f);
        }
        int byte = byte_of(code);
        if (byte < 0) return false;
        qw_buf_putc(out, (char)byte);
    }
    return spelling.size > 0;
}

bool qw_byte_level_add(qw_vocab *vocab, qw_token id, qw_str spelling, qw_buf *scratch) {
    qw_buf_truncate(scratch, 0);
    if (!append_bytes(scratch, spelling)) return false;
    qw_vocab_add(vocab, id, qw_buf_str(scratch));
    return true;
}

bool qw_byte_level_merge(qw_vocab *vocab, qw_str left, qw_str right, qw_buf *scratch) {
    qw_buf_truncate(scratch, 0);
    if (!append_bytes(scratch, left)) return false;
    size_t split = scratch->size;
    return append_bytes(scratch, right) && qw_vocab_add_merge(vocab, qw_buf_str(scratch), split);
}
