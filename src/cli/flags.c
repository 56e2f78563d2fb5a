#include "cli/flags.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/file.h"
#include "base/nearest.h"
#include "base/units.h"

qw_status qw_choose(const char *choices, const char *word, size_t *index, qw_error *err) {
    qw_nearest nearest = {.typed = qw_str_of(word)};
    *index = 0;
    for (const char *at = choices; *at; ++*index) {
        size_t size = strcspn(at, "|");
        if (size == strlen(word) && strncasecmp(at, word, size) == 0) return QW_OK;
        if (size > 2) qw_nearest_offer(&nearest, (qw_str){at, size});
        at += size + (at[size] == '|');
    }
    if (!nearest.best.data) return QW_FAIL(err, QW_INVALID, "'%s' is none of %s", word, choices);
    return QW_FAIL(err, QW_INVALID, "'%s' is none of %s; did you mean %.*s?", word, choices,
                   (int)nearest.best.size, nearest.best.data);
}

static qw_status set_number(const qw_flag *flag, const char *value, void *field, qw_error *err) {
    char *end = NULL;
    size_t whole = 0;
    double number = strtod(value, &end);
    bool valid = end != value && !*end;
    if (flag->kind == QW_FLAG_COUNT) {
        valid = qw_parse_size(value, &whole) && (!valid || number == (double)whole);
        number = (double)whole;
    }
    if (!valid || !(number >= flag->min && number <= flag->max))
        return QW_FAIL(err, QW_INVALID, "'%s' is no %snumber from %.10g to %.10g", value,
                       flag->kind == QW_FLAG_COUNT ? "whole " : "", flag->min, flag->max);
    if (flag->kind == QW_FLAG_COUNT)
        *(size_t *)field = whole;
    else
        *(double *)field = number;
    return QW_OK;
}

static qw_status set_value(const qw_flag *flag, const char *value, void *field, qw_error *err) {
    const char *choices =
        flag->kind == QW_FLAG_SWITCH ? "0|1|off|on|no|yes|false|true" : flag->value;
    size_t choice = 0;
    switch (flag->kind) {
    case QW_FLAG_TEXT:
        *(const char **)field = value;
        return *value ? QW_OK : QW_FAIL(err, QW_INVALID, "the value is empty");
    case QW_FLAG_LIST:
        QW_PUSH((qw_names *)field, value);
        return *value ? QW_OK : QW_FAIL(err, QW_INVALID, "the value is empty");
    case QW_FLAG_BYTES:
        if (qw_parse_size(value, field)) return QW_OK;
        return QW_FAIL(err, QW_INVALID, "'%s' is no size, such as 500M or 24GiB", value);
    case QW_FLAG_SWITCH:
    case QW_FLAG_CHOICE:
        QW_TRY(qw_choose(choices, value, &choice, err));
        if (flag->kind == QW_FLAG_SWITCH)
            *(bool *)field = choice % 2;
        else
            *(size_t *)field = choice;
        return QW_OK;
    default: return set_number(flag, value, field, err);
    }
}

/* `origin` names where the value came from, for the error. */
static qw_status set(const qw_flag_group *group, void *fields, const qw_flag *flag,
                     const char *origin, const char *value, qw_error *err) {
    if (group->own_fields) fields = group->own_fields;
    qw_status st = value ? set_value(flag, value, (char *)fields + flag->offset, err) : QW_OK;
    if (st != QW_OK) qw_error_prefix(err, "%.*s", (int)strcspn(origin, "="), origin);
    return st;
}

static qw_status read_environment(const qw_flag_group *group, void *fields, qw_error *err) {
    for (const qw_flag *flag = group->flags; flag->name; flag++) {
        char name[80];
        snprintf(name, sizeof name, "QWARM_%s", flag->name);
        for (char *c = name; *c; c++) *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
        if (flag->qmlx_variable)
            QW_TRY(set(group, fields, flag, flag->qmlx_variable, qw_env(flag->qmlx_variable), err));
        QW_TRY(set(group, fields, flag, name, qw_env(name), err));
    }
    return QW_OK;
}

const qw_flag *qw_flag_find(const qw_flag_group *groups, qw_str word, const qw_flag_group **group) {
    for (*group = groups; (*group)->title; ++*group)
        for (const qw_flag *flag = (*group)->flags; flag->name; flag++)
            if (qw_str_starts(word, "--") ? qw_str_is(qw_str_from(word, 2), flag->name)
                                          : flag->short_form && qw_str_is(word, flag->short_form))
                return flag;
    return NULL;
}

static qw_status unknown_flag(const qw_flag_group *groups, qw_str word, qw_error *err) {
    qw_nearest nearest = {.typed = qw_str_from(word, strspn(word.data, "-"))};
    for (; groups->title; groups++)
        for (const qw_flag *flag = groups->flags; flag->name; flag++)
            qw_nearest_offer(&nearest, qw_str_of(flag->name));
    qw_nearest_offer(&nearest, QW_STR("help"));
    if (!nearest.best.data)
        return QW_FAIL(err, QW_INVALID, "there is no flag %.*s; see --help", (int)word.size,
                       word.data);
    return QW_FAIL(err, QW_INVALID, "there is no flag %.*s; did you mean --%s?", (int)word.size,
                   word.data, nearest.best.data);
}

/* Reads the flag at **argv, and moves to its value if that is a word of its own. */
static qw_status read_flag(const qw_flag_group *groups, char ***argv, void *fields, qw_error *err) {
    const char *word = **argv;
    qw_str name = {word, strcspn(word, "=")};
    const qw_flag_group *group = NULL;
    const qw_flag *flag = qw_flag_find(groups, name, &group);
    if (!flag) return unknown_flag(groups, name, err);
    const char *value = word[name.size]                ? word + name.size + 1
                        : flag->kind == QW_FLAG_SWITCH ? "on"
                                                       : *++*argv;
    if (!value) return QW_FAIL(err, QW_INVALID, "%s needs a value: %s", word, flag->value);
    return set(group, fields, flag, word, value, err);
}

bool qw_is_help_flag(const char *word) {
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

qw_status qw_flags_parse(const qw_flag_group *groups, char **argv, void *fields,
                         qw_names *arguments, qw_error *err) {
    for (const qw_flag_group *group = groups; group->title; group++)
        QW_TRY(read_environment(group, fields, err));
    for (bool only_words = false; *argv; argv++) {
        if (!only_words && qw_is_help_flag(*argv)) return QW_CANCELLED;
        if (!only_words && strcmp(*argv, "--") == 0)
            only_words = true;
        else if (!only_words && (*argv)[0] == '-' && (*argv)[1])
            QW_TRY(read_flag(groups, &argv, fields, err));
        else
            QW_PUSH(arguments, *argv);
    }
    return QW_OK;
}
