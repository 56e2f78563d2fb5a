#include "runtime/model_name.h"

#include <ctype.h>
#include <stdio.h>
#include <strings.h>

static bool are_alike(qw_str a, qw_str b) {
    return a.size == b.size && strncasecmp(a.data, b.data, a.size) == 0;
}

static bool is_spelled_as(qw_str name, qw_str asked) {
    if (name.size != asked.size) return false;
    for (size_t i = 0; i < name.size; i++)
        if (tolower((unsigned char)name.data[i]) != tolower((unsigned char)asked.data[i]) &&
            !(name.data[i] == ':' && asked.data[i] == '-'))
            return false;
    return true;
}

static qw_str without_suffix(qw_str text, const char *suffix) {
    size_t rest = text.size - qw_min(text.size, strlen(suffix));
    return are_alike(qw_str_from(text, rest), qw_str_of(suffix)) ? qw_str_slice(text, 0, rest)
                                                                 : text;
}

static qw_str last_part(qw_str path) {
    size_t slash = qw_str_find_last(path, QW_STR("/"));
    return slash == QW_NOWHERE ? path : qw_str_from(path, slash + 1);
}

qw_name_match qw_match_model_name(const char *model, qw_str asked) {
    qw_str full = without_suffix(without_suffix(qw_str_of(model), "/"), ":latest");
    asked = without_suffix(without_suffix(asked, "/"), ":latest");
    if (asked.size == 0) return QW_OTHER_NAME;
    if (are_alike(full, asked)) return QW_FULL_NAME;
    size_t colon = qw_str_find_last(full, QW_STR(":"));
    qw_str bare =
        colon == QW_NOWHERE ? without_suffix(full, ".gguf") : qw_str_slice(full, 0, colon);
    bool is_short = is_spelled_as(last_part(full), asked) || are_alike(bare, asked) ||
                    are_alike(last_part(bare), asked);
    return is_short ? QW_SHORT_NAME : QW_OTHER_NAME;
}

size_t qw_find_model_name(const qw_names *models, qw_str asked) {
    for (qw_name_match wanted = QW_FULL_NAME; wanted > QW_OTHER_NAME; wanted--)
        for (size_t i = 0; i < models->count; i++)
            if (qw_match_model_name(models->items[i], asked) == wanted) return i;
    for (size_t i = 0; i < models->count; i++) {
        char alias[32] = QW_MODEL_ALIAS;
        if (i > 0) snprintf(alias, sizeof alias, QW_MODEL_ALIAS "-%zu", i + 1);
        if (qw_str_is(asked, alias)) return i;
    }
    return QW_NOWHERE;
}
