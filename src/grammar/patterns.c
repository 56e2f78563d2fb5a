#include "grammar/patterns.h"

#include <stdlib.h>

void qw_patterns_init(qw_patterns *p) {
    *p = (qw_patterns){.known = json_object_new_object(), .budget.limit = QW_MAX_PATTERN_WORK};
}

void qw_patterns_free(qw_patterns *p) {
    for (size_t i = 0; i < p->dfas.count; i++) qw_dfa_free(p->dfas.items[i]);
    free(p->dfas.items);
    qw_json_free(p->known);
}

static qw_dfa *find(const qw_patterns *p, const char *key) {
    const qw_json *index = qw_json_get(p->known, key);
    return index ? p->dfas.items[json_object_get_int(index)] : NULL;
}

static qw_dfa *keep(qw_patterns *p, const char *key, qw_dfa *dfa) {
    if (!dfa) return NULL;
    if (key) json_object_object_add(p->known, key, json_object_new_int((int32_t)p->dfas.count));
    QW_PUSH(&p->dfas, dfa);
    return dfa;
}

qw_dfa *qw_patterns_compile(qw_patterns *p, qw_str pattern, bool search, qw_regex_reading reading,
                            const char **error) {
    const char *problem = NULL;
    qw_buf key = {0};
    qw_buf_printf(&key, "%d%d", search, (int)reading);
    if (qw_work_spend(&p->budget, 8 + pattern.size / 4)) qw_json_quote(&key, pattern);
    qw_dfa *dfa = find(p, key.data);
    if (!dfa)
        dfa = keep(p, key.data, qw_regex_compile(pattern, search, reading, &p->budget, &problem));
    qw_buf_free(&key);
    if (error) *error = problem;
    return dfa;
}

qw_dfa *qw_patterns_builtin(qw_patterns *p, const char *pattern) {
    return qw_patterns_compile(p, qw_str_of(pattern), false, QW_NARROW, NULL);
}

qw_dfa *qw_patterns_intersect(qw_patterns *p, qw_dfa *a, qw_dfa *b) {
    if (!a || !b || a == b || !qw_work_spend(&p->budget, 8)) return a ? a : b;
    char *key = qw_format("%p&%p", (void *)a, (void *)b);
    qw_dfa *dfa = find(p, key);
    if (!dfa) dfa = keep(p, key, qw_dfa_intersect(a, b, &p->budget));
    free(key);
    return dfa;
}

qw_dfa *qw_patterns_complement(qw_patterns *p, const qw_dfa *of) {
    if (!qw_work_spend(&p->budget, 8)) return NULL;
    char *key = qw_format("!%p", (const void *)of);
    qw_dfa *dfa = find(p, key);
    if (!dfa) dfa = keep(p, key, qw_dfa_complement(of, &p->budget));
    free(key);
    return dfa;
}

qw_dfa *qw_patterns_except(qw_patterns *p, const qw_str *texts, size_t count) {
    if (count == 0 || !qw_work_spend(&p->budget, 0)) return NULL;
    qw_dfa *listed = qw_dfa_of_texts(texts, count, &p->budget);
    qw_dfa *others = qw_dfa_complement(listed, &p->budget);
    qw_dfa_free(listed);
    return keep(p, NULL, others);
}
