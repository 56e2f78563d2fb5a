/* blob.h: downloads and verifies one file's contents. */
#pragma once
#include "hub/client.h"
#include "hub/name.h"

typedef struct {
    const char *name; /* In the repository. */
    qw_str id;        /* SHA-256 of the contents, or else git's SHA-1 of a blob. */
    size_t size;
    bool is_gguf; /* Its header is then checked before the rest is downloaded. */
    const char *url, *path;
} qw_hub_blob;

/* Waits for the lock at `path`. The caller closes *fd unless it is negative. */
QW_MUST_USE qw_status qw_hub_blob_lock(const qw_hub_client *client, const qw_hub_blob *blob,
                                       const char *path, int *fd, qw_error *err);

/* Resumes an earlier download, if any. The blob gets its name only once its checksum is right. */
QW_MUST_USE qw_status qw_hub_blob_download(qw_hub_client *client, const qw_hub_blob *blob,
                                           qw_error *err);
