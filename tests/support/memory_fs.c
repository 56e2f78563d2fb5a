#include "support/memory_fs.h"

#include <errno.h>
#include <stdlib.h>

/* A descriptor is its inode's number, plus this if it holds the lock. */
enum { LOCK_HANDLE = 1 << 30 };

static memory_name *find(const memory_names *names, const char *path) {
    for (size_t i = 0; i < names->count; i++)
        if (strcmp(names->items[i].path, path) == 0) return &names->items[i];
    return NULL;
}

static void drop(memory_names *names, memory_name *name) {
    free(name->path);
    *name = names->items[--names->count];
}

static void clear(memory_names *names) {
    while (names->count > 0) drop(names, &names->items[names->count - 1]);
}

static void copy_names(memory_names *to, const memory_names *from) {
    clear(to);
    for (size_t i = 0; i < from->count; i++)
        QW_PUSH(to, (memory_name){qw_strdup(from->items[i].path), from->items[i].inode});
}

static size_t used(const memory_fs *m) {
    size_t bytes = 0;
    for (size_t i = 0; i < m->names.count; i++)
        bytes += m->inodes.items[m->names.items[i].inode].bytes.size;
    return bytes;
}

/* Takes the lock, and says how this call is to fail. */
static int enter(memory_fs *m, bool by_path) {
    pthread_mutex_lock(&m->lock);
    size_t call = m->calls++;
    if (call >= m->cut_power_at) return EIO;
    if (m->unplugged) return by_path ? ENOENT : EIO;
    return call >= m->fail_from && call < m->fail_to ? m->failure : 0;
}

static int leave(memory_fs *m, int failure) {
    pthread_mutex_unlock(&m->lock);
    return failure;
}

/* As enter, and ENOENT unless the file or folder is there. */
static int enter_file(memory_fs *m, const char *path, memory_name **name) {
    int failure = enter(m, true);
    *name = find(&m->names, path);
    if (!*name) *name = find(&m->folders, path);
    return failure ? failure : *name ? 0 : ENOENT;
}

static int make_dir(const qw_fs *fs, const char *path) {
    memory_fs *m = fs->context;
    int failure = enter(m, true);
    if (failure || find(&m->folders, path)) return leave(m, failure);
    if (used(m) >= m->capacity) return leave(m, ENOSPC);
    QW_PUSH(&m->folders, (memory_name){qw_strdup(path), m->inodes.count});
    QW_PUSH(&m->inodes, (memory_inode){0});
    return leave(m, 0);
}

static int remove_dir(const qw_fs *fs, const char *path) {
    memory_fs *m = fs->context;
    int failure = enter(m, true);
    memory_name *name = find(&m->folders, path);
    if (!failure && !name) failure = ENOENT;
    if (!failure) drop(&m->folders, name);
    return leave(m, failure);
}

static int list(const qw_fs *fs, const char *dir, qw_visit_fn *visit, void *context) {
    memory_fs *m = fs->context;
    memory_names names = {0};
    int failure = enter(m, true);
    if (!failure) copy_names(&names, &m->names);
    leave(m, 0);
    size_t size = strlen(dir) - qw_str_ends(qw_str_of(dir), "/");
    for (size_t i = 0; i < names.count; i++) {
        const char *path = names.items[i].path;
        if (strncmp(path, dir, size) == 0 && path[size] == '/' && !strchr(path + size + 1, '/'))
            visit(context, path + size + 1);
    }
    clear(&names);
    free(names.items);
    return failure;
}

static int space(const qw_fs *fs, const char *dir, size_t *free_bytes, size_t *total_bytes) {
    memory_fs *m = fs->context;
    int failure = enter(m, true);
    *total_bytes = m->hides_space ? QW_GIB : m->capacity;
    *free_bytes = *total_bytes - qw_min(*total_bytes, used(m));
    return leave(m, failure);
}

static int sync_dir(const qw_fs *fs, const char *dir) {
    memory_fs *m = fs->context;
    int failure = enter(m, true);
    if (!failure) copy_names(&m->synced_names, &m->names);
    return leave(m, failure);
}

static int stat_file(const qw_fs *fs, const char *path, qw_file_info *out) {
    memory_fs *m = fs->context;
    memory_name *name = NULL;
    int failure = enter_file(m, path, &name);
    if (failure) return leave(m, failure);
    const memory_inode *inode = &m->inodes.items[name->inode];
    *out = (qw_file_info){inode->bytes.size, inode->modified_ns, name->inode + 1,
                          !find(&m->folders, path)};
    return leave(m, 0);
}

static int touch(const qw_fs *fs, const char *path, uint64_t modified_ns) {
    memory_fs *m = fs->context;
    memory_name *name = NULL;
    int failure = enter_file(m, path, &name);
    if (!failure) m->inodes.items[name->inode].modified_ns = modified_ns;
    return leave(m, failure);
}

static int rename_file(const qw_fs *fs, const char *from, const char *to) {
    memory_fs *m = fs->context;
    memory_name *name = NULL;
    int failure = enter_file(m, from, &name);
    if (failure) return leave(m, failure);
    memory_name moved = {qw_strdup(to), name->inode};
    drop(&m->names, name);
    name = find(&m->names, to);
    if (name) drop(&m->names, name);
    QW_PUSH(&m->names, moved);
    return leave(m, 0);
}

static int remove_file(const qw_fs *fs, const char *path) {
    memory_fs *m = fs->context;
    memory_name *name = NULL;
    int failure = enter_file(m, path, &name);
    if (!failure) drop(&m->names, name);
    return leave(m, failure);
}

static int open_file(const qw_fs *fs, const char *path, qw_open_mode mode, int *file) {
    memory_fs *m = fs->context;
    int failure = enter(m, true);
    memory_name *name = find(&m->names, path);
    if (failure || (!name && mode == QW_OPEN_READ)) return leave(m, failure ? failure : ENOENT);
    size_t inode = name ? name->inode : 0;
    if (!name || mode == QW_OPEN_REPLACE) {
        if (name) drop(&m->names, name);
        inode = m->inodes.count;
        QW_PUSH(&m->inodes, (memory_inode){0});
        QW_PUSH(&m->names, (memory_name){qw_strdup(path), inode});
    }
    if (mode == QW_OPEN_LOCK && m->inodes.items[inode].locked) return leave(m, EWOULDBLOCK);
    m->inodes.items[inode].locked |= mode == QW_OPEN_LOCK;
    *file = (int)inode + (mode == QW_OPEN_LOCK ? LOCK_HANDLE : 0);
    m->open_files++;
    return leave(m, 0);
}

static int read_file(const qw_fs *fs, int file, size_t offset, void *data, size_t size) {
    memory_fs *m = fs->context;
    int failure = enter(m, false);
    qw_str bytes = qw_buf_str(&m->inodes.items[file].bytes);
    if (!failure && offset + size > bytes.size) failure = ENODATA;
    if (!failure) memcpy(data, bytes.data + offset, size);
    return leave(m, failure);
}

static void prefetch(const qw_fs *fs, int file, size_t offset, size_t size) {}

/* A write that fails leaves half of its bytes. */
static int append(const qw_fs *fs, int file, const void *data, size_t size) {
    memory_fs *m = fs->context;
    int failure = enter(m, false);
    size_t room = m->capacity - qw_min(m->capacity, used(m));
    if (!failure && size > room) failure = ENOSPC;
    qw_buf_append(&m->inodes.items[file].bytes,
                  (qw_str){data, failure ? qw_min(size / 2, room) : size});
    return leave(m, failure);
}

static int sync_file(const qw_fs *fs, int file) {
    memory_fs *m = fs->context;
    int failure = enter(m, false);
    if (!failure) m->inodes.items[file].synced_size = m->inodes.items[file].bytes.size;
    return leave(m, failure);
}

static void close_file(const qw_fs *fs, int file) {
    memory_fs *m = fs->context;
    pthread_mutex_lock(&m->lock);
    if (file >= LOCK_HANDLE) m->inodes.items[file - LOCK_HANDLE].locked = false;
    m->open_files--;
    leave(m, 0);
}

memory_fs *memory_fs_create(void) {
    memory_fs *m = qw_alloc(1, sizeof *m);
    m->fs = (qw_fs){make_dir, remove_dir,  list,        space,     sync_dir,  stat_file,
                    touch,    rename_file, remove_file, open_file, read_file, prefetch,
                    append,   sync_file,   close_file,  m};
    pthread_mutex_init(&m->lock, NULL);
    memory_fs_heal(m);
    return m;
}

void memory_fs_free(memory_fs *m) {
    for (size_t i = 0; i < m->inodes.count; i++) qw_buf_free(&m->inodes.items[i].bytes);
    clear(&m->names);
    clear(&m->synced_names);
    clear(&m->folders);
    free(m->folders.items);
    free(m->inodes.items);
    free(m->names.items);
    free(m->synced_names.items);
    pthread_mutex_destroy(&m->lock);
    free(m);
}

void memory_fs_heal(memory_fs *m) {
    pthread_mutex_lock(&m->lock);
    m->fail_to = 0;
    m->cut_power_at = SIZE_MAX;
    m->unplugged = m->hides_space = false;
    m->capacity = QW_GIB;
    leave(m, 0);
}

void memory_fs_reboot(memory_fs *m, uint64_t seed) {
    memory_fs_heal(m);
    for (size_t i = m->names.count; i-- > 0;) {
        const memory_name *synced = find(&m->synced_names, m->names.items[i].path);
        if ((!synced || synced->inode != m->names.items[i].inode) && qw_random_next(&seed) % 2)
            drop(&m->names, &m->names.items[i]);
    }
    for (size_t i = 0; i < m->synced_names.count; i++) {
        memory_name old = m->synced_names.items[i];
        if (!find(&m->names, old.path) && qw_random_next(&seed) % 2)
            QW_PUSH(&m->names, (memory_name){qw_strdup(old.path), old.inode});
    }
    copy_names(&m->synced_names, &m->names);
    for (size_t i = 0; i < m->inodes.count; i++) {
        memory_inode *inode = &m->inodes.items[i];
        if (qw_random_next(&seed) % 2) qw_buf_truncate(&inode->bytes, inode->synced_size);
        for (size_t at = inode->synced_size; at < inode->bytes.size; at += 7)
            inode->bytes.data[at] ^= 0x55;
        inode->synced_size = inode->bytes.size;
    }
}

memory_name *memory_fs_file(memory_fs *m, const char *ending, size_t index) {
    memory_name *found = NULL;
    pthread_mutex_lock(&m->lock);
    for (size_t i = 0; i < m->names.count && !found; i++)
        if (qw_str_ends(qw_str_of(m->names.items[i].path), ending) && index-- == 0)
            found = &m->names.items[i];
    leave(m, 0);
    return found;
}

size_t memory_fs_count(memory_fs *m, const char *ending) {
    size_t count = 0;
    while (memory_fs_file(m, ending, count)) count++;
    return count;
}

size_t memory_fs_used(memory_fs *m) {
    pthread_mutex_lock(&m->lock);
    size_t bytes = used(m);
    leave(m, 0);
    return bytes;
}
