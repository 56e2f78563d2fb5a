/* The automata of patterns, against PCRE2 and against trying every short string. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdio.h>

#include "grammar/patterns.h"
#include "grammar/string_formats.h"
#include "support/check.h"

static const char *pick(uint64_t *seed, const char *const *choices, size_t count) {
    return choices[random_below(seed, count)];
}

static void write_pattern(uint64_t *seed, size_t depth, qw_buf *out) {
    static const char *const ATOMS[] = {"a",   "b",     "a",    "1",      "-",       ".",  "\\d",
                                        "\\s", "\\S",   "[ab]", "[^a]",   "[a-b1-]", "é",  "\\x61",
                                        "\\w", "[\\D]", "\\n",  "(?i:A)", "[^\\s-]", "\\W"};
    static const char *const ASSERTIONS[] = {"^", "$", "\\b", "\\B"};
    static const char *const GROUPS[] = {"(", "(?:", "(", "(?=", "(?!"};
    static const char *const REPEATS[] = {"", "", "", "*", "+", "?", "{2}", "{0,2}", "{1,}", "*?"};
    for (size_t left = 1 + random_below(seed, 3); left > 0; left--) {
        size_t kind = random_below(seed, 10);
        if (kind < 2) {
            qw_buf_puts(out, pick(seed, ASSERTIONS, QW_COUNT(ASSERTIONS)));
            continue;
        }
        if (kind < 5 && depth > 0) {
            size_t group = random_below(seed, QW_COUNT(GROUPS));
            qw_buf_puts(out, GROUPS[group]);
            write_pattern(seed, depth - 1, out);
            qw_buf_putc(out, ')');
            if (group >= 3) continue;
        } else {
            /* The last atom scans Unicode's tables, so it is rare. */
            qw_buf_puts(out, pick(seed, ATOMS, QW_COUNT(ATOMS) - (random_below(seed, 8) > 0)));
        }
        qw_buf_puts(out, pick(seed, REPEATS, QW_COUNT(REPEATS)));
        if (left > 1 && random_below(seed, 5) == 0) qw_buf_putc(out, '|');
    }
}

static bool pcre_matches(const pcre2_code *code, qw_str text) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    int result = pcre2_match(code, (PCRE2_SPTR)text.data, text.size, 0, 0, match, NULL);
    pcre2_match_data_free(match);
    CHECK(result >= PCRE2_ERROR_NOMATCH);
    return result >= 0;
}

static pcre2_code *pcre_compile(qw_str pattern, uint32_t options) {
    int error = 0;
    size_t at = 0;
    options |= PCRE2_UTF | PCRE2_NO_START_OPTIMIZE | PCRE2_NO_AUTO_POSSESS;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern.data, pattern.size, options, &error, &at, NULL);
    CHECK(code);
    return code;
}

static bool matches(const qw_dfa *dfa, qw_str text) {
    return qw_string_set_has(&(qw_string_set){dfa, 0, QW_UNBOUNDED}, text);
}

/* PCRE2 stands in for ECMA-262 with one set of options, and for Python with another. */
static void the_two_readings_enclose_other_engines(void **state) {
    static const char *const CHARACTERS[] = {"a", "b", "a", "1", "-", " ", "é", "\n", "٣"};
    enum { UNDISPUTED = 6 };
    uint64_t seed = 1;
    size_t matched = 0;
    for (size_t run = 0; run < 300; run++) {
        qw_buf pattern = {0};
        write_pattern(&seed, 2, &pattern);
        qw_patterns patterns;
        qw_patterns_init(&patterns);
        qw_str source = qw_buf_str(&pattern);
        const qw_dfa *narrow = qw_patterns_compile(&patterns, source, true, QW_NARROW, NULL);
        const qw_dfa *wide = qw_patterns_compile(&patterns, source, true, QW_WIDE, NULL);
        CHECK(narrow && wide);
        pcre2_code *engines[] = {pcre_compile(source, PCRE2_DOLLAR_ENDONLY),
                                 pcre_compile(source, PCRE2_UCP)};
        for (size_t i = 0; i < 200; i++) {
            qw_buf text = {0};
            bool is_undisputed = i % 4 < 2;
            for (size_t left = random_below(&seed, 7); left > 0; left--)
                qw_buf_puts(&text, pick(&seed, CHARACTERS,
                                        is_undisputed ? UNDISPUTED : QW_COUNT(CHARACTERS)));
            bool want = pcre_matches(engines[i % 2], qw_buf_str(&text));
            bool surely = matches(narrow, qw_buf_str(&text));
            bool possibly = matches(wide, qw_buf_str(&text));
            if (surely > want || want > possibly || (is_undisputed && surely != possibly))
                FAIL("/%s/ on '%s': %d, %d, %d", source.data, qw_buf_str(&text).data, surely, want,
                     possibly);
            matched += want;
            qw_buf_free(&text);
        }
        for (size_t i = 0; i < QW_COUNT(engines); i++) pcre2_code_free(engines[i]);
        qw_patterns_free(&patterns);
        qw_buf_free(&pattern);
    }
    CHECK(matched > 15000 && matched < 45000);
}

/* Counts the strings of the set that begin with this prefix, and checks every prefix on the way. */
static size_t count_by_trying(const qw_string_set *set, qw_dfa_state state, size_t length) {
    size_t count = qw_string_fits(set, state, length);
    for (const char *next = "ab1"; *next && length < set->most; next++)
        count += count_by_trying(set, qw_dfa_next(set->dfa, state, (uint8_t)*next), length + 1);
    CHECK(qw_string_may_fit(set, state, length) == (count > 0));
    return count;
}

static void a_prefix_fits_only_if_a_match_of_an_allowed_length_follows(void **state) {
    uint64_t seed = 2;
    size_t total = 0;
    for (size_t run = 0; run < 200; run++) {
        qw_buf pattern = {0};
        write_pattern(&seed, 2, &pattern);
        qw_patterns p;
        qw_patterns_init(&p);
        qw_dfa *dfa = qw_patterns_compile(&p, qw_buf_str(&pattern), run % 2, QW_NARROW, NULL);
        dfa = qw_patterns_intersect(&p, dfa, qw_patterns_builtin(&p, "[ab1]*"));
        if (run % 3 == 0)
            dfa = qw_patterns_intersect(&p, qw_patterns_complement(&p, dfa),
                                        qw_patterns_builtin(&p, "[ab1]*"));
        uint32_t least = (uint32_t)random_below(&seed, 4);
        qw_string_set set = {dfa, least, least + (uint32_t)random_below(&seed, 3)};
        CHECK(qw_dfa_prepare_min_length(dfa, least, &p.budget));
        size_t count = count_by_trying(&set, QW_DFA_START, 0);
        CHECK(qw_string_set_count(&set, 1000, &p.budget) == count);
        CHECK(qw_string_set_count(&set, 5, &p.budget) == qw_min(count, 5));
        total += count;
        qw_patterns_free(&p);
        qw_buf_free(&pattern);
    }
    CHECK(total > 1000);
}

static void a_date_is_a_day_of_the_calendar(void **state) {
    qw_patterns p;
    qw_patterns_init(&p);
    const qw_dfa *dates = qw_patterns_builtin(&p, qw_string_format_named(QW_STR("date"))->valid);
    static const int DAYS[] = {0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 0};
    for (int year = 0; year < 10000; year++) {
        bool is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        for (int i = 0; i < 14 * 33; i++) {
            int month = i / 33;
            int day = i % 33;
            if (year % 500 != 0 && (month != 2 || day < 28)) continue;
            char text[40];
            snprintf(text, sizeof text, "%04d-%02d-%02d", year, month, day);
            bool exists = year > 0 && day > 0 && day <= DAYS[month] + (month == 2 && is_leap);
            if (matches(dates, qw_str_of(text)) != exists) FAIL("%s", text);
        }
    }
    qw_patterns_free(&p);
}

static void bad_and_hostile_patterns_are_refused_with_a_reason(void **state) {
    static const char *const CASES[][2] = {
        {"(a)\\1", "backreferences"},
        {"(?<=a)b", "lookbehind"},
        {"(a", "'(' is not closed"},
        {"a)", "has no '('"},
        {"[a", "'[' is not closed"},
        {"[b-a]", "out of order"},
        {"a{2,1}", "out of order"},
        {"a{,3}", "{0,n}"},
        {"*a", "nothing to repeat"},
        {"a++", "nothing to repeat"},
        {"a\\", "backslash"},
        {"\\q", "unknown escape"},
        {"\\u12", "malformed"},
        {"\\p{Greek}", "general categories"},
        {"(?x)a", "unsupported"},
        {"a[ab]{30}$", "too large"},
        {"((a{999}){999}){999}", "too large"},
        {"(((){9999}){9999}){9999}", "too large"},
    };
    for (size_t i = 0; i < QW_COUNT(CASES); i++) {
        qw_work_budget budget = {.limit = QW_MAX_PATTERN_WORK / 16};
        const char *error = NULL;
        CHECK(!qw_regex_compile(qw_str_of(CASES[i][0]), true, QW_NARROW, &budget, &error));
        if (!strstr(error, CASES[i][1])) FAIL("/%s/: %s", CASES[i][0], error);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_two_readings_enclose_other_engines),
        cmocka_unit_test(a_prefix_fits_only_if_a_match_of_an_allowed_length_follows),
        cmocka_unit_test(a_date_is_a_day_of_the_calendar),
        cmocka_unit_test(bad_and_hostile_patterns_are_refused_with_a_reason),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
