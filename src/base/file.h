/* file.h: plain file helpers for models and settings. The store goes through fs.h instead. */
#pragma once
#include "base/buffer.h"
#include "base/error.h"

/* Appends the whole file to out. QW_NOT_FOUND if it is absent. */
QW_MUST_USE qw_status qw_file_read(const char *path, size_t max_bytes, qw_buf *out, qw_error *err);

QW_MUST_USE qw_status qw_file_write(const char *path, qw_str bytes, qw_error *err);

/* QW_IO, with the path and what the errno means. */
static inline qw_status qw_cannot_write(const char *path, int failure, qw_error *err) {
    return QW_FAIL(err, QW_IO, "cannot write %s: %s", path, strerror(failure));
}

/* Whether dir/name is a regular file, after links. */
bool qw_file_exists(const char *dir, const char *name);
bool qw_is_dir(const char *path);

/* These return 0 or an errno. A file that ends too soon gives ENODATA. */
QW_MUST_USE int qw_read_at(int fd, size_t offset, void *data, size_t size);
QW_MUST_USE int qw_write_all(int fd, const void *data, size_t size);
QW_MUST_USE int qw_sync(int fd); /* Returns once the bytes would survive a power cut. */
QW_MUST_USE int qw_make_dirs(const char *path,
                             unsigned mode); /* `mode` is for the innermost folder. */

/* Starts to read a range into the page cache, and does not wait. Linux may cut a long one short. */
void qw_prefetch_file(int fd, size_t offset, size_t size);

/* The variable's value, or NULL if it is unset or empty. */
const char *qw_env(const char *name);

/* `name` under the user's cache folder. The caller frees it. */
char *qw_user_cache_path(const char *name);
