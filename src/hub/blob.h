/* blob.h: one file's contents, from the hub into the cache that other clients share. */
#pragma once
#include "hub/client.h"

enum { QW_GIT_ID_DIGITS = 40, QW_SHA256_DIGITS = 64 };

typedef struct {
    const char *name; /* In the repository. */
    qw_str id;        /* SHA-256 of the contents, or else git's SHA-1 of a blob. */
    size_t size;
    bool is_gguf; /* Then a model that qwarm cannot run is refused before its weights arrive. */
    const char *url, *path;
} qw_hub_blob;

/* Waits for the lock at `path`. The caller closes *fd unless it is negative. */
QW_MUST_USE qw_status qw_hub_blob_lock(const qw_hub_client *client, const qw_hub_blob *blob,
                                       const char *path, int *fd, qw_error *err);

/* Goes on where an earlier download stopped. The blob appears once its checksum is right. */
QW_MUST_USE qw_status qw_hub_blob_download(qw_hub_client *client, const qw_hub_blob *blob,
                                           qw_error *err);
