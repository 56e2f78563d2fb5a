/* flags.h: parses a command line from tables of flags. Every flag can also be set as
 * QWARM_FLAG_NAME. */
#pragma once
#include "base/buffer.h"
#include "base/memory.h"

typedef enum {
    QW_FLAG_SWITCH, /* bool */
    QW_FLAG_TEXT,   /* const char * */
    QW_FLAG_LIST,   /* qw_names; repeatable */
    QW_FLAG_COUNT,  /* size_t, from min to max; takes K and M */
    QW_FLAG_BYTES,  /* size_t */
    QW_FLAG_NUMBER, /* double, from min to max */
    QW_FLAG_CHOICE, /* size_t: the index within `value`, which lists them as "a|b|c" */
} qw_flag_kind;

typedef struct {
    const char *name; /* Without its dashes. NULL ends a table. */
    qw_flag_kind kind;
    size_t offset;     /* Of the field that it sets. */
    const char *value; /* How help names the value. */
    const char *help;  /* NULL keeps it out of the help. */
    double min, max;
    const char *qmlx_variable; /* The environment variable that qMLX reads for it, or NULL. */
    const char *short_form;    /* Such as "-p", or NULL. */
} qw_flag;

typedef struct {
    const char *title; /* NULL ends a list of groups. */
    const qw_flag *flags;
    void *own_fields; /* The struct that these flags set; NULL for the parser's `fields`. */
} qw_flag_group;

/* Reads the environment and then argv, whose strings it borrows, into `fields`. The rest of the
 * words go to `arguments`. Returns QW_CANCELLED if the user asked for help. */
QW_MUST_USE qw_status qw_flags_parse(const qw_flag_group *groups, char **argv, void *fields,
                                     qw_names *arguments, qw_error *err);

/* `word` has its dashes. NULL if there is no such flag. */
const qw_flag *qw_flag_find(const qw_flag_group *groups, qw_str word, const qw_flag_group **group);
bool qw_is_help_flag(const char *word);

/* The index of `word` in "a|b|c", in any case. */
QW_MUST_USE qw_status qw_choose(const char *choices, const char *word, size_t *index,
                                qw_error *err);
