#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/units.h"

#define MAX_TRANSFER_BYTES QW_GIB /* macOS rejects a single call of 2 GiB. */

qw_status qw_file_read(const char *path, size_t max_bytes, qw_buf *out, qw_error *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        qw_status st = errno == ENOENT ? QW_NOT_FOUND : QW_IO;
        return QW_FAIL(err, st, "cannot read %s: %s", path, strerror(errno));
    }
    qw_status st = QW_OK;
    char block[16384];
    for (size_t total = 0; st == QW_OK;) {
        ssize_t got = read(fd, block, sizeof block);
        if (got == 0) break;
        if (got < 0) {
            st = QW_FAIL(err, QW_IO, "cannot read %s: %s", path, strerror(errno));
            break;
        }
        qw_buf_append(out, (qw_str){block, (size_t)got});
        total += (size_t)got;
        if (total > max_bytes)
            st = QW_FAIL(err, QW_INVALID, "%s is larger than %s", path,
                         qw_format_bytes(max_bytes).text);
    }
    close(fd);
    return st;
}

qw_status qw_file_write(const char *path, qw_str bytes, qw_error *err) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    int failure = fd < 0 ? errno : qw_write_all(fd, bytes.data, bytes.size);
    if (fd >= 0 && close(fd) < 0 && !failure) failure = errno;
    return failure ? qw_cannot_write(path, failure, err) : QW_OK;
}

bool qw_file_exists(const char *dir, const char *name) {
    char *path = qw_format("%s/%s", dir, name);
    struct stat info;
    bool exists = stat(path, &info) == 0 && S_ISREG(info.st_mode);
    free(path);
    return exists;
}

bool qw_is_dir(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

int qw_read_at(int fd, size_t offset, void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(fd, (char *)data + done, qw_min(size - done, MAX_TRANSFER_BYTES),
                            (off_t)(offset + done));
        if (got == 0) return ENODATA;
        if (got < 0 && errno != EINTR) return errno;
        if (got > 0) done += (size_t)got;
    }
    return 0;
}

void qw_prefetch_file(int fd, size_t offset, size_t size) {
#ifdef __APPLE__
    fcntl(fd, F_RDADVISE, &(struct radvisory){(off_t)offset, (int)size});
#else
    posix_fadvise(fd, (off_t)offset, (off_t)size, POSIX_FADV_WILLNEED);
#endif
}

int qw_write_all(int fd, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t put = write(fd, (const char *)data + done, qw_min(size - done, MAX_TRANSFER_BYTES));
        if (put < 0 && errno != EINTR) return errno;
        if (put > 0) done += (size_t)put;
    }
    return 0;
}

int qw_sync(int fd) {
#ifdef F_FULLFSYNC
    /* On macOS fsync leaves the bytes in the drive's cache. Network volumes offer nothing more. */
    if (fcntl(fd, F_FULLFSYNC) == 0) return 0;
#endif
    return fsync(fd) < 0 ? errno : 0;
}

int qw_make_dirs(const char *path, unsigned mode) {
    char *partial = qw_strdup(path);
    for (char *slash = strchr(partial, '/'); slash; slash = strchr(slash + 1, '/')) {
        if (slash == partial || slash[strspn(slash, "/")] == '\0') continue;
        *slash = '\0';
        mkdir(partial, 0777); /* The last mkdir reports whatever went wrong here. */
        *slash = '/';
    }
    free(partial);
    if (mkdir(path, (mode_t)mode) == 0) return 0;
    int failure = errno;
    if (qw_is_dir(path)) return 0;
    return failure == EEXIST ? ENOTDIR : failure;
}

const char *qw_env(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

char *qw_user_cache_path(const char *name) {
    const char *cache = qw_env("XDG_CACHE_HOME");
    if (cache) return qw_format("%s/%s", cache, name);
    const char *home = qw_env("HOME");
    const struct passwd *user = home ? NULL : getpwuid(getuid());
    if (user) home = user->pw_dir;
    return qw_format("%s/.cache/%s", home ? home : ".", name);
}
