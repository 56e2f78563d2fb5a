#include "base/fs.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

static int outcome(int result) {
    return result < 0 ? errno : 0;
}

static int posix_make_dir(const qw_fs *fs, const char *path) {
    return qw_make_dirs(path, 0700);
}

static int posix_remove_dir(const qw_fs *fs, const char *path) {
    return outcome(rmdir(path));
}

static int posix_list(const qw_fs *fs, const char *dir, qw_visit_fn *visit, void *context) {
    DIR *stream = opendir(dir);
    if (!stream) return errno;
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(stream);
        if (!entry) break;
        visit(context, entry->d_name);
    }
    int failure = errno;
    closedir(stream);
    return failure;
}

static int posix_space(const qw_fs *fs, const char *dir, size_t *free_bytes, size_t *total_bytes) {
    struct statvfs info;
    if (statvfs(dir, &info) < 0) return errno;
    *free_bytes = (size_t)info.f_bavail * info.f_frsize;
    *total_bytes = (size_t)info.f_blocks * info.f_frsize;
    return 0;
}

static int posix_sync(const qw_fs *fs, int file) {
    return qw_sync(file);
}

static int posix_sync_dir(const qw_fs *fs, const char *dir) {
    int fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return errno;
    int failure = posix_sync(fs, fd);
    close(fd);
    return failure == EINVAL ? 0 : failure; /* Some file systems cannot sync a folder. */
}

static int posix_stat(const qw_fs *fs, const char *path, qw_file_info *out) {
    struct stat info;
    if (stat(path, &info) < 0) return errno;
    out->size = (size_t)info.st_size;
    out->modified_ns = qw_timespec_to_ns(info.st_mtim);
    out->identity = qw_mix64((uint64_t)info.st_dev) ^ (uint64_t)info.st_ino;
    out->is_regular = S_ISREG(info.st_mode);
    return 0;
}

static int posix_touch(const qw_fs *fs, const char *path, uint64_t modified_ns) {
    struct timespec when = qw_timespec_from_ns(modified_ns);
    return outcome(utimensat(AT_FDCWD, path, (struct timespec[]){when, when}, 0));
}

static int posix_rename(const qw_fs *fs, const char *from, const char *to) {
    return outcome(rename(from, to));
}

static int posix_remove(const qw_fs *fs, const char *path) {
    return outcome(unlink(path));
}

static int posix_open(const qw_fs *fs, const char *path, qw_open_mode mode, int *file) {
    static const int FLAGS[] = {
        [QW_OPEN_READ] = O_RDONLY,
        [QW_OPEN_REPLACE] = O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW,
        [QW_OPEN_LOCK] = O_RDWR | O_CREAT | O_NOFOLLOW,
    };
    int fd = open(path, FLAGS[mode] | O_CLOEXEC, 0600);
    if (fd < 0) return errno;
    if (mode == QW_OPEN_LOCK && flock(fd, LOCK_EX | LOCK_NB) < 0) {
        int failure = errno;
        close(fd);
        return failure;
    }
    *file = fd;
    return 0;
}

#ifdef O_DIRECT
static bool is_cached(int file, size_t offset) {
    void *page = mmap(NULL, 1, PROT_READ, MAP_SHARED, file, (off_t)offset);
    unsigned char resident = 1;
    if (page == MAP_FAILED) return true;
    mincore(page, 1, &resident);
    munmap(page, 1);
    return resident & 1;
}

/* Reads whole blocks past the page cache, which saves filling it and copying out of it. Returns how
 * many bytes that gave: none if they are cached anyway, or if the file system cannot do it. */
static size_t read_direct(int file, size_t offset, void *data, size_t size) {
    if (size < QW_MIB || ((uintptr_t)data | offset) % QW_FS_BLOCK_BYTES != 0 ||
        is_cached(file, offset + size / 2 / QW_FS_BLOCK_BYTES * QW_FS_BLOCK_BYTES) ||
        fcntl(file, F_SETFL, O_DIRECT) < 0)
        return 0;
    ssize_t got = pread(file, data, size - size % QW_FS_BLOCK_BYTES, (off_t)offset);
    fcntl(file, F_SETFL, 0);
    return got > 0 ? (size_t)got : 0;
}
#else
/* The same on macOS, which itself uses what is cached and handles a partial block. */
static size_t read_direct(int file, size_t offset, void *data, size_t size) {
    if (size < QW_MIB || fcntl(file, F_NOCACHE, 1) < 0) return 0;
    int failure = qw_read_at(file, offset, data, size);
    fcntl(file, F_NOCACHE, 0);
    return failure ? 0 : size;
}
#endif

static int posix_read(const qw_fs *fs, int file, size_t offset, void *data, size_t size) {
    size_t done = read_direct(file, offset, data, size);
    return qw_read_at(file, offset + done, (char *)data + done, size - done);
}

static void posix_prefetch(const qw_fs *fs, int file, size_t offset, size_t size) {
    qw_prefetch_file(file, offset, size);
}

static int posix_append(const qw_fs *fs, int file, const void *data, size_t size) {
    return qw_write_all(file, data, size);
}

static void posix_close(const qw_fs *fs, int file) {
    close(file);
}

const qw_fs *qw_fs_posix(void) {
    static const qw_fs POSIX = {
        .make_dir = posix_make_dir,
        .remove_dir = posix_remove_dir,
        .list = posix_list,
        .space = posix_space,
        .sync_dir = posix_sync_dir,
        .stat = posix_stat,
        .touch = posix_touch,
        .rename = posix_rename,
        .remove = posix_remove,
        .open = posix_open,
        .read = posix_read,
        .prefetch = posix_prefetch,
        .append = posix_append,
        .sync = posix_sync,
        .close = posix_close,
    };
    return &POSIX;
}
