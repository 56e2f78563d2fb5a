#include "base/nearest.h"

#include <ctype.h>

enum { MAX_COMPARED = 48 };

static bool same_letter(char a, char b) {
    return tolower((unsigned char)a) == tolower((unsigned char)b) || (a == '_' && b == '-');
}

/* The Damerau-Levenshtein distance: insertions, deletions, substitutions and adjacent swaps. */
static size_t edit_distance(qw_str a, qw_str b) {
    size_t d[MAX_COMPARED + 1][MAX_COMPARED + 1];
    for (size_t i = 0; i <= a.size; i++) {
        for (size_t j = 0; j <= b.size; j++) {
            d[i][j] = i + j;
            if (i == 0 || j == 0) continue;
            d[i][j] = qw_min(qw_min(d[i - 1][j], d[i][j - 1]) + 1,
                             d[i - 1][j - 1] + !same_letter(a.data[i - 1], b.data[j - 1]));
            if (i > 1 && j > 1 && a.data[i - 1] == b.data[j - 2] && a.data[i - 2] == b.data[j - 1])
                d[i][j] = qw_min(d[i][j], d[i - 2][j - 2] + 1);
        }
    }
    return d[a.size][b.size];
}

void qw_nearest_offer(qw_nearest *nearest, qw_str candidate) {
    qw_str typed = nearest->typed;
    if (typed.size == 0 || qw_max(typed.size, candidate.size) > MAX_COMPARED) return;
    size_t distance = edit_distance(typed, candidate);
    bool is_part = typed.size >= 3 && qw_str_find(candidate, typed) != QW_NOWHERE;
    if (!is_part && distance > qw_max(typed.size / 3, 1)) return;
    if (nearest->best.data && distance >= nearest->distance) return;
    nearest->best = candidate;
    nearest->distance = distance;
}
