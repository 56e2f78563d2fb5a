#include "cli/flags.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/file.h"
#include "base/units.h"

enum { HELP_COLUMN = 36 };

/* The index of `word` in "a|b|c", in any case, or QW_NOWHERE. */
static size_t find_choice(const char *choices, const char *word) {
    for (size_t index = 0; *choices; index++) {
        size_t size = strcspn(choices, "|");
        if (size == strlen(word) && strncasecmp(choices, word, size) == 0) return index;
        choices += size + (choices[size] == '|');
    }
    return QW_NOWHERE;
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
        return *value ? QW_OK : QW_FAIL(err, QW_INVALID, "it is empty");
    case QW_FLAG_LIST:
        QW_PUSH((qw_names *)field, value);
        return *value ? QW_OK : QW_FAIL(err, QW_INVALID, "it is empty");
    case QW_FLAG_BYTES:
        if (qw_parse_size(value, field)) return QW_OK;
        return QW_FAIL(err, QW_INVALID, "'%s' is no size, such as 500M or 24GiB", value);
    case QW_FLAG_SWITCH:
    case QW_FLAG_CHOICE:
        choice = find_choice(choices, value);
        if (choice == QW_NOWHERE)
            return QW_FAIL(err, QW_INVALID, "'%s' is none of %s", value, choices);
        if (flag->kind == QW_FLAG_SWITCH)
            *(bool *)field = choice % 2;
        else
            *(size_t *)field = choice;
        return QW_OK;
    default: return set_number(flag, value, field, err);
    }
}

/* `origin` names where the value came from, for the error. */
static qw_status set(const qw_flag_group *group, const qw_flag *flag, const char *origin,
                     const char *value, qw_error *err) {
    qw_status st =
        value ? set_value(flag, value, (char *)group->fields + flag->offset, err) : QW_OK;
    if (st != QW_OK) qw_error_prefix(err, "%.*s", (int)strcspn(origin, "="), origin);
    return st;
}

static qw_status read_environment(const qw_flag_group *group, qw_error *err) {
    for (const qw_flag *flag = group->flags; flag->name; flag++) {
        char name[80];
        snprintf(name, sizeof name, "QWARM_%s", flag->name);
        for (char *c = name; *c; c++) *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
        if (flag->old_variable)
            QW_TRY(set(group, flag, flag->old_variable, qw_env(flag->old_variable), err));
        QW_TRY(set(group, flag, name, qw_env(name), err));
    }
    return QW_OK;
}

static void print_help(const qw_command_line *line) {
    fputs(line->usage, stdout);
    for (const qw_flag_group *group = line->groups; group->title; group++) {
        printf("\n%s:\n", group->title);
        for (const qw_flag *flag = group->flags; flag->name; flag++) {
            if (!flag->help) continue;
            int width = printf("  --%s %s", flag->name, flag->value ? flag->value : "");
            if (width >= HELP_COLUMN) putchar('\n');
            printf("%*s%s\n", width >= HELP_COLUMN ? HELP_COLUMN : HELP_COLUMN - width, "",
                   flag->help);
        }
    }
    puts("\nEach flag can also be set in the environment: --cache-dir as QWARM_CACHE_DIR.");
}

/* Reads the flag at **argv, and moves to its value if that is a word of its own. */
static qw_status read_flag(const qw_command_line *line, char ***argv, qw_error *err) {
    const char *word = **argv;
    size_t size = strcspn(word, "=");
    for (const qw_flag_group *group = line->groups; group->title && word[1] == '-'; group++) {
        for (const qw_flag *flag = group->flags; flag->name; flag++) {
            if (!qw_str_is((qw_str){word + 2, size - 2}, flag->name)) continue;
            const char *value = word[size]                     ? word + size + 1
                                : flag->kind == QW_FLAG_SWITCH ? "on"
                                                               : *++*argv;
            if (!value) return QW_FAIL(err, QW_INVALID, "%s needs a value: %s", word, flag->value);
            return set(group, flag, word, value, err);
        }
    }
    return QW_FAIL(err, QW_INVALID, "there is no flag %.*s; see --help", (int)size, word);
}

qw_status qw_flags_parse(const qw_command_line *line, char **argv, qw_names *arguments,
                         qw_error *err) {
    for (const qw_flag_group *group = line->groups; group->title; group++)
        QW_TRY(read_environment(group, err));
    for (bool only_words = false; *argv; argv++) {
        if (!only_words && (strcmp(*argv, "--help") == 0 || strcmp(*argv, "-h") == 0)) {
            print_help(line);
            return QW_CANCELLED;
        }
        if (!only_words && strcmp(*argv, "--") == 0)
            only_words = true;
        else if (!only_words && (*argv)[0] == '-' && (*argv)[1])
            QW_TRY(read_flag(line, &argv, err));
        else if (arguments->count == line->max_arguments)
            return QW_FAIL(err, QW_INVALID, "unexpected argument '%s'; see --help", *argv);
        else
            QW_PUSH(arguments, *argv);
    }
    return QW_OK;
}
