/* memory_fs.h: a file system in memory that fails on demand, and knows what was synced. */
#pragma once
#include <pthread.h>

#include "base/buffer.h"
#include "base/fs.h"
#include "base/memory.h"

typedef struct {
    qw_buf bytes;
    size_t synced_size;
    uint64_t modified_ns;
    bool locked;
} memory_inode;

typedef struct {
    char *path;
    size_t inode;
} memory_name;

typedef QW_ARRAY(memory_name) memory_names;

typedef struct {
    qw_fs fs;
    pthread_mutex_t lock; /* Hold it to change the fields below while a store is open. */

    size_t calls;              /* So far, of those that can fail. */
    size_t fail_from, fail_to; /* Calls in [from, to) give `failure`. */
    int failure;
    size_t cut_power_at; /* From this call on nothing works, until memory_fs_reboot. */
    bool unplugged;      /* Every path is absent, and none can be made. */
    size_t capacity;     /* In bytes. */
    bool hides_space;    /* A full disk only shows when a write fails. */
    size_t open_files;

    QW_ARRAY(memory_inode) inodes;
    memory_names names, synced_names;
    memory_names folders; /* Files do not need theirs to exist, and a power cut loses none. */
} memory_fs;

memory_fs *memory_fs_create(void);
void memory_fs_free(memory_fs *m);

/* Makes every call work again. */
void memory_fs_heal(memory_fs *m);

/* After a power cut: each name that changed since its folder was synced may or may not have, and
 * bytes that were not synced are lost or garbled. */
void memory_fs_reboot(memory_fs *m, uint64_t seed);

/* Files whose names end so. The second gives the index-th one, or NULL. */
size_t memory_fs_count(memory_fs *m, const char *ending);
memory_name *memory_fs_file(memory_fs *m, const char *ending, size_t index);
size_t memory_fs_used(memory_fs *m);
