#include "hub/blob.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "formats/gguf.h"

/* Enough for the header of a GGUF file with Qwen's vocabulary. */
#define GGUF_START_BYTES (16 * QW_MIB)

/* A large file takes a while, so this shows its progress and can be interrupted. */
static qw_status hash_contents(const qw_hub_blob *blob, int fd, qw_progress progress,
                               EVP_MD_CTX *hash, qw_error *err) {
    char *label = qw_format("checking %s", blob->name);
    char *block = qw_alloc(QW_MIB, 1);
    qw_status st = QW_OK;
    for (size_t at = 0; st == QW_OK && at < blob->size; at += QW_MIB) {
        size_t size = qw_min(QW_MIB, blob->size - at);
        if (qw_read_at(fd, at, block, size) != 0 || !EVP_DigestUpdate(hash, block, size))
            st = QW_FAIL(err, QW_IO, "cannot read the download back");
        else if (!qw_progress_report(progress, label, at + size, blob->size))
            st = QW_FAIL(err, QW_CANCELLED, "interrupted");
    }
    free(block);
    free(label);
    return st;
}

static qw_status verify(const qw_hub_blob *blob, int fd, qw_progress progress, qw_error *err) {
    bool git = blob->id.size == QW_GIT_ID_DIGITS;
    char head[32];
    size_t head_size = git ? (size_t)snprintf(head, sizeof head, "blob %zu", blob->size) + 1 : 0;
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    bool begun = hash && EVP_DigestInit_ex(hash, git ? EVP_sha1() : EVP_sha256(), NULL) &&
                 EVP_DigestUpdate(hash, head, head_size);
    qw_status st = begun ? hash_contents(blob, fd, progress, hash, err)
                         : QW_FAIL(err, QW_IO, "OpenSSL cannot compute its checksum");
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    if (st == QW_OK &&
        !(EVP_DigestFinal_ex(hash, digest, &size) && lseek(fd, 0, SEEK_END) == (off_t)blob->size &&
          qw_str_is(blob->id, qw_hex_of(digest, size).text)))
        st = QW_FAIL(err, QW_CORRUPT, "its checksum is not the one that the hub lists; try again");
    EVP_MD_CTX_free(hash);
    return st;
}

qw_status qw_hub_blob_download(qw_hub_client *client, const qw_hub_blob *blob, qw_error *err) {
    char *partial = qw_format("%s.qwarm.incomplete", blob->path);
    char *label = qw_format("downloading %s", blob->name);
    int fd = open(partial, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    qw_status st = fd < 0 ? qw_cannot_write(partial, errno, err) : QW_OK;
    if (st == QW_OK && blob->is_gguf) {
        st = qw_hub_get_file(client, blob->url, label, fd, blob->size, GGUF_START_BYTES, err);
        if (st == QW_OK) st = qw_gguf_check_start(partial, blob->size, err);
    }
    if (st == QW_OK) st = qw_hub_get_file(client, blob->url, label, fd, blob->size, SIZE_MAX, err);
    if (st == QW_OK) st = verify(blob, fd, client->progress, err);
    if (st == QW_CORRUPT || st == QW_UNSUPPORTED || st == QW_INVALID) unlink(partial);
    int failure = st == QW_OK ? qw_sync(fd) : 0;
    if (st == QW_OK && (failure || rename(partial, blob->path) < 0))
        st = qw_cannot_write(blob->path, failure ? failure : errno, err);
    if (fd >= 0) close(fd);
    free(label);
    free(partial);
    return st;
}

qw_status qw_hub_blob_lock(const qw_hub_client *client, const qw_hub_blob *blob, const char *path,
                           int *fd, qw_error *err) {
    *fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*fd < 0) return qw_cannot_write(path, errno, err);
    for (bool told = false; flock(*fd, LOCK_EX | LOCK_NB) < 0; told = true) {
        if (errno != EWOULDBLOCK) return qw_cannot_write(path, errno, err);
        if (!qw_progress_report(client->progress, "", 0, 0))
            return QW_FAIL(err, QW_CANCELLED, "interrupted");
        if (!told) qw_log("waiting for another program to download %s", blob->name);
        usleep(100000);
    }
    return QW_OK;
}
