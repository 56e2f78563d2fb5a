/* fs.h: the file-system interface. Every disk access of the store goes through it, so that tests
 * can fail any call, fill the disk or cut the power.
 *
 * Calls return 0 or an errno, and may come from several threads at once. */
#pragma once
#include "base/common.h"

typedef enum {
    QW_OPEN_READ,
    QW_OPEN_REPLACE, /* Creates or empties the file, for writing. */
    QW_OPEN_LOCK,    /* Creates the file and locks it until closed; EWOULDBLOCK if it is held. */
} qw_open_mode;

typedef struct {
    size_t size;
    uint64_t modified_ns;
    uint64_t identity; /* Differs when the name comes to mean another file. */
    bool is_regular;
} qw_file_info;

/* A large read is faster if its offset, size and address are multiples of this. */
#define QW_FS_BLOCK_BYTES ((size_t)4096)

typedef void qw_visit_fn(void *context, const char *name);

typedef struct qw_fs qw_fs;
struct qw_fs {
    int (*make_dir)(const qw_fs *fs, const char *path);   /* With its parents; mode 0700. */
    int (*remove_dir)(const qw_fs *fs, const char *path); /* Only an empty one. */
    int (*list)(const qw_fs *fs, const char *dir, qw_visit_fn *visit, void *context);
    int (*space)(const qw_fs *fs, const char *dir, size_t *free_bytes, size_t *total_bytes);
    int (*sync_dir)(const qw_fs *fs, const char *dir);

    int (*stat)(const qw_fs *fs, const char *path, qw_file_info *out);
    int (*touch)(const qw_fs *fs, const char *path, uint64_t modified_ns);
    int (*rename)(const qw_fs *fs, const char *from, const char *to);
    int (*remove)(const qw_fs *fs, const char *path);

    int (*open)(const qw_fs *fs, const char *path, qw_open_mode mode, int *file);
    /* All of it or a failure: ENODATA if the file ends first. */
    int (*read)(const qw_fs *fs, int file, size_t offset, void *data, size_t size);
    /* A hint that these bytes will be read soon. */
    void (*prefetch)(const qw_fs *fs, int file, size_t offset, size_t size);
    int (*append)(const qw_fs *fs, int file, const void *data, size_t size);
    int (*sync)(const qw_fs *fs, int file);
    void (*close)(const qw_fs *fs, int file);

    void *context; /* Private to the implementation. */
};

const qw_fs *qw_fs_posix(void);
