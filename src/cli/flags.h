/* flags.h: command lines from tables. Every flag can also be set as QWARM_FLAG_NAME. */
#pragma once
#include "api/service.h"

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
    size_t offset;     /* Of its field. */
    const char *value; /* How help names the value. */
    const char *help;  /* NULL keeps it out of the help. */
    double min, max;
    const char *old_variable; /* qMLX's name for it, or NULL. */
} qw_flag;

typedef struct {
    const char *title; /* NULL ends a list of groups. */
    const qw_flag *flags;
    void *fields;
} qw_flag_group;

typedef struct {
    const char *usage; /* Printed above the flags. */
    const qw_flag_group *groups;
    size_t max_arguments;
} qw_command_line;

/* Reads the environment and then argv, whose strings it borrows. The rest of the words go to
 * `arguments`. After --help it has printed the help, and returns QW_CANCELLED. */
QW_MUST_USE qw_status qw_flags_parse(const qw_command_line *line, char **argv, qw_names *arguments,
                                     qw_error *err);
