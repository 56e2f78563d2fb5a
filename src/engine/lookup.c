/* It scans instead of keeping an index: that needs no memory, and no time before the first token.
 */
#include "engine/lookup.h"

enum { BLOCK = 64 };

/* Whether `a` and then `b` start in the block. It has no branch, so compilers vectorise it. */
static bool holds_pair(const qw_token *block, qw_token a, qw_token b) {
    int found = 0;
    for (size_t i = 0; i < BLOCK; i++) found |= (block[i] == a) & (block[i + 1] == b);
    return found;
}

static size_t common_ending(const qw_token *tokens, size_t source, size_t count) {
    size_t length = 0;
    while (length < qw_min(source, QW_LONGEST_MATCH) &&
           tokens[source - 1 - length] == tokens[count - 1 - length])
        length++;
    return length;
}

qw_match qw_find_match(const qw_token *tokens, size_t count, qw_match known) {
    /* Sources from `end` on were looked at. */
    for (size_t end = count; end > 2 && known.length < QW_LONGEST_MATCH;) {
        size_t first = end - qw_min(BLOCK, end - 2);
        bool worth_it = end - first < BLOCK ||
                        holds_pair(tokens + first - 2, tokens[count - 2], tokens[count - 1]);
        for (size_t source = end; worth_it && source-- > first;) {
            size_t length = common_ending(tokens, source, count);
            if (length > qw_max(known.length, 1)) known = (qw_match){source, length};
        }
        end = first;
    }
    return known;
}

void qw_match_guess(qw_match match, const qw_token *tokens, size_t count, qw_token *out,
                    size_t wanted) {
    for (size_t i = 0, at = match.source; i < wanted; i++, at++)
        out[i] = at < count ? tokens[at] : out[at - count];
}
