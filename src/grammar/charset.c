#include "grammar/charset.h"

#include <stdlib.h>
#include <utf8proc.h>

void qw_charset_add(qw_charset *set, uint32_t low, uint32_t high) {
    QW_PUSH(set, (qw_char_range){low, high});
}

static int by_low(const void *a, const void *b) {
    return qw_compare(((const qw_char_range *)a)->low, ((const qw_char_range *)b)->low);
}

void qw_charset_normalize(qw_charset *set) {
    if (set->count < 2) return;
    qsort(set->items, set->count, sizeof *set->items, by_low);
    qw_char_range *last = set->items;
    for (size_t i = 1; i < set->count; i++) {
        if (set->items[i].low > last->high + 1)
            *++last = set->items[i];
        else if (set->items[i].high > last->high)
            last->high = set->items[i].high;
    }
    set->count = (size_t)(last - set->items) + 1;
}

bool qw_charset_has(const qw_charset *set, uint32_t code) {
    for (size_t first = 0, end = set->count; first < end;) {
        size_t middle = (first + end) / 2;
        if (code < set->items[middle].low)
            end = middle;
        else if (code > set->items[middle].high)
            first = middle + 1;
        else
            return true;
    }
    return false;
}

void qw_charset_invert(qw_charset *set) {
    qw_charset_normalize(set);
    qw_charset gaps = {0};
    uint32_t next = 0;
    for (size_t i = 0; i < set->count; i++) {
        if (set->items[i].low > next) qw_charset_add(&gaps, next, set->items[i].low - 1);
        next = set->items[i].high + 1;
    }
    if (next <= QW_LAST_CODE_POINT) qw_charset_add(&gaps, next, QW_LAST_CODE_POINT);
    free(set->items);
    *set = gaps;
}

uint32_t qw_categories_named(qw_str name) {
    /* In the order of utf8proc_category_t. */
    static const char CODES[] = "CnLuLlLtLmLoMnMcMeNdNlNoPcPdPsPePiPfPoSmScSkSoZsZlZpCcCfCsCo";
    static const char *const LONG_NAMES[][2] = {
        {"Letter", "L"},
        {"Uppercase_Letter", "Lu"},
        {"Lowercase_Letter", "Ll"},
        {"Mark", "M"},
        {"Number", "N"},
        {"Decimal_Number", "Nd"},
        {"Punctuation", "P"},
        {"Symbol", "S"},
        {"Separator", "Z"},
        {"Control", "Cc"},
        {"digit", "Nd"},
    };
    for (size_t i = 0; i < QW_COUNT(LONG_NAMES); i++)
        if (qw_str_is(name, LONG_NAMES[i][0])) name = qw_str_of(LONG_NAMES[i][1]);
    uint32_t categories = 0;
    for (size_t i = 0; CODES[2 * i] && (name.size == 1 || name.size == 2); i++)
        if (memcmp(CODES + 2 * i, name.data, name.size) == 0) categories |= 1U << i;
    return categories;
}

void qw_charset_add_categories(qw_charset *set, uint32_t categories, qw_work_budget *budget) {
    /* Past the first four planes are only tags, variation selectors and private use. They count as
     * unassigned, which saves three quarters of the look-ups. */
    enum { SCANNED = 0x32400, LOOKUPS_PER_UNIT = 4 };
    if (!qw_work_spend(budget, SCANNED / LOOKUPS_PER_UNIT)) return;
    bool was_inside = false;
    for (uint32_t code = 0; code < SCANNED; code++) {
        bool inside = categories >> utf8proc_category((utf8proc_int32_t)code) & 1;
        if (inside && !was_inside) qw_charset_add(set, code, code);
        if (inside) set->items[set->count - 1].high = code;
        was_inside = inside;
    }
    if (categories >> UTF8PROC_CATEGORY_CN & 1) qw_charset_add(set, SCANNED, QW_LAST_CODE_POINT);
}

uint32_t qw_next_code_point(qw_str *text) {
    utf8proc_int32_t code = 0;
    utf8proc_ssize_t size =
        utf8proc_iterate((const utf8proc_uint8_t *)text->data, (utf8proc_ssize_t)text->size, &code);
    *text = qw_str_from(*text, size > 0 ? (size_t)size : 1);
    return size > 0 ? (uint32_t)code : 0xfffd;
}
