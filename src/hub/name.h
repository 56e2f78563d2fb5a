/* name.h: the ways to name a model on the hub: OWNER/NAME[:QUANT], or the URL of one of its pages
 * or files. */
#pragma once
#include "base/buffer.h"
#include "base/error.h"

/* Owns its strings, none of which needs quoting in a URL or can lead out of a folder. */
typedef struct {
    char *repo;     /* OWNER/NAME */
    char *revision; /* A branch, a tag or a commit. */
    char *quant;    /* Or NULL. */
    char *path;     /* A GGUF file, or a folder that holds one; NULL for the whole repository. */
} qw_hub_name;

/* QW_NOT_FOUND if the text is neither a name nor a URL, and QW_INVALID for a URL that is not of a
 * model on the hub. Free `out` even after a failure. */
QW_MUST_USE qw_status qw_hub_name_parse(const char *text, qw_hub_name *out, qw_error *err);
void qw_hub_name_free(qw_hub_name *name);

/* OWNER/NAME, and after a colon the quantisation or path. The caller frees it. */
char *qw_hub_name_text(const qw_hub_name *name);

/* Whether each part of the path has only letters, digits and ._- and does not start with a dot. */
bool qw_hub_is_plain_path(qw_str path);

enum { QW_GIT_ID_DIGITS = 40, QW_SHA256_DIGITS = 64 };

/* Whether the text is exactly that many lower-case hexadecimal digits. */
bool qw_hub_is_id(qw_str text, size_t digits);
