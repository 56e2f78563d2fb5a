#include "formats/table.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/log.h"
#include "base/units.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

#define CHUNK_BYTES QW_MIB /* Per checksum. Digests depend on it. */
enum { BATCH_CHUNKS = 256 };

typedef struct {
    size_t file;
    struct stat info; /* When the table was opened. */
} watched_file;

typedef struct {
    qw_table base;
    qw_reader *reader;
    qw_table_shards shards;
    uint64_t *first_rows; /* [shard], and then the number of rows. */
    QW_ARRAY(const qw_entry *) entries;
    QW_ARRAY(watched_file) files;
} file_table;

static const qw_model_file *file_of(const file_table *t, size_t file) {
    return &t->reader->catalog.files.items[file];
}

/* Also makes *row count from the shard's first. */
static const qw_table_shard *shard_of(const file_table *t, uint64_t *row) {
    size_t low = 0;
    for (size_t high = t->shards.count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        *(t->first_rows[middle] <= *row ? &low : &high) = middle;
    }
    *row -= t->first_rows[low];
    return &t->shards.items[low];
}

static void prefetch_row(const qw_table *table, uint64_t row) {
    const file_table *t = (const file_table *)table;
    const qw_table_shard *shard = shard_of(t, &row);
    for (size_t i = 0; i < QW_COUNT(shard->entries) && shard->entries[i]; i++) {
        const qw_entry *entry = shard->entries[i];
        size_t bytes = entry->bytes / shard->tensor.rows;
        qw_prefetch_file(file_of(t, entry->place.file)->fd, entry->place.offset + row * bytes,
                         bytes);
    }
}

static qw_status read_row(const qw_table *table, uint64_t row, float *out, qw_error *err) {
    const file_table *t = (const file_table *)table;
    const qw_table_shard *shard = shard_of(t, &row);
    return qw_reader_read_row(t->reader, &shard->tensor, row, out, err);
}

/* A file that was renamed, replaced or deleted still has its contents under our descriptor. */
static qw_status check_files(const qw_table *table, qw_error *err) {
    const file_table *t = (const file_table *)table;
    for (const watched_file *w = t->files.items; w < t->files.items + t->files.count; w++) {
        struct stat now;
        if (fstat(file_of(t, w->file)->fd, &now) != 0 || now.st_size != w->info.st_size ||
            now.st_mtim.tv_sec != w->info.st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != w->info.st_mtim.tv_nsec)
            return QW_FAIL(err, QW_IO, "%s has changed; restart qwarm to serve the new file",
                           file_of(t, w->file)->path);
    }
    return QW_OK;
}

typedef struct {
    const file_table *table;
    const qw_entry *entry;
    uint64_t key;
    size_t first_chunk;
    uint8_t *buffers; /* [thread][CHUNK_BYTES] */
    qw_digest sums[BATCH_CHUNKS];
    qw_status statuses[BATCH_CHUNKS];
    qw_error errors[BATCH_CHUNKS];
} hashing;

static void hash_chunk(void *context, size_t task, size_t thread) {
    hashing *h = context;
    size_t at = (h->first_chunk + task) * CHUNK_BYTES;
    size_t size = qw_min(CHUNK_BYTES, h->entry->bytes - at);
    uint8_t *buffer = h->buffers + thread * CHUNK_BYTES;
    h->statuses[task] = qw_catalog_read(&h->table->reader->catalog, h->entry->place, at, size,
                                        buffer, &h->errors[task]);
    h->sums[task] = qw_checksum(buffer, size, h->key + at);
}

static qw_status hash_entry(hashing *h, qw_pool *pool, qw_progress progress, size_t done_bytes,
                            qw_digest *total, qw_error *err) {
    size_t chunks = qw_div_up(h->entry->bytes, CHUNK_BYTES);
    for (h->first_chunk = 0; h->first_chunk < chunks; h->first_chunk += BATCH_CHUNKS) {
        if (!qw_progress_report(progress, "hashing the n-gram table",
                                done_bytes + h->first_chunk * CHUNK_BYTES,
                                h->table->base.file_bytes))
            return QW_FAIL(err, QW_CANCELLED, "loading was interrupted");
        size_t count = qw_min(BATCH_CHUNKS, chunks - h->first_chunk);
        qw_pool_run(pool, count, hash_chunk, h);
        for (size_t i = 0; i < count; i++) {
            if (h->statuses[i] != QW_OK) *err = h->errors[i];
            QW_TRY(h->statuses[i]);
            total->words[0] += h->sums[i].words[0];
            total->words[1] += h->sums[i].words[1];
        }
    }
    return QW_OK;
}

static qw_status hash_entries(const file_table *t, qw_pool *pool, qw_progress progress,
                              qw_digest *out, qw_error *err) {
    hashing *h = qw_alloc(1, sizeof *h);
    h->table = t;
    h->buffers = qw_alloc(qw_pool_threads(pool), CHUNK_BYTES);
    *out = (qw_digest){0};
    qw_status st = QW_OK;
    for (size_t i = 0, done_bytes = 0; i < t->entries.count && st == QW_OK; i++) {
        h->entry = t->entries.items[i];
        h->key = qw_mix64(i + 1);
        st = hash_entry(h, pool, progress, done_bytes, out, err);
        done_bytes += h->entry->bytes;
    }
    free(h->buffers);
    free(h);
    return st == QW_OK ? check_files(&t->base, err) : st;
}

/* Names the bytes without reading them: a write to a file changes its ctime. */
static qw_digest identity_of(const file_table *t) {
    qw_buf text = {0};
    for (const watched_file *w = t->files.items; w < t->files.items + t->files.count; w++)
        qw_buf_printf(&text, "%ju %ju %jd %jd.%ld;", (uintmax_t)w->info.st_dev,
                      (uintmax_t)w->info.st_ino, (intmax_t)w->info.st_size,
                      (intmax_t)w->info.st_ctim.tv_sec, w->info.st_ctim.tv_nsec);
    for (size_t i = 0; i < t->entries.count; i++)
        qw_buf_printf(&text, "%zu %zu %zu;", t->entries.items[i]->place.file,
                      t->entries.items[i]->place.offset, t->entries.items[i]->bytes);
    qw_digest identity = qw_sha256(text.data, text.size);
    qw_buf_free(&text);
    return identity;
}

/* The hash of the bytes is kept in the user's cache folder, so only the first start reads them. */
static qw_status hash_or_recall(const file_table *t, qw_pool *pool, qw_progress progress,
                                qw_digest *out, qw_error *err) {
    char *folder = qw_user_cache_path("qwarm/tables");
    char *path = qw_format("%s/%s", folder, qw_digest_hex(identity_of(t)).text);
    qw_buf text = {0};
    qw_error problem;
    qw_status st = QW_OK;
    if (qw_file_read(path, QW_KIB, &text, &problem) != QW_OK ||
        !qw_digest_parse(qw_buf_str(&text).data, out)) {
        qw_log("hashing the n-gram table once: %s", qw_format_bytes(t->base.file_bytes).text);
        st = hash_entries(t, pool, progress, out, err);
        int failure = st == QW_OK ? qw_make_dirs(folder, 0700) : 0;
        qw_status kept = failure ? qw_cannot_write(folder, failure, &problem) : st;
        if (kept == QW_OK)
            kept = qw_file_write(path, qw_str_of(qw_digest_hex(*out).text), &problem);
        if (st == QW_OK && kept != QW_OK)
            qw_warn("%s; the next start will hash the table again", problem.message);
    }
    qw_buf_free(&text);
    free(path);
    free(folder);
    return st;
}

static qw_status find_digest(qw_table *table, qw_pool *pool, qw_progress progress, qw_error *err) {
    const file_table *t = (const file_table *)table;
    qw_digest of_bytes;
    QW_TRY(hash_or_recall(t, pool, progress, &of_bytes, err));
    qw_buf text = {0};
    qw_buf_printf(&text, "%s", qw_digest_hex(of_bytes).text);
    for (size_t i = 0; i < t->shards.count; i++) {
        const qw_tensor *tensor = &t->shards.items[i].tensor;
        qw_buf_printf(&text, "; %d %d %u %08x", (int)tensor->stored.coding,
                      (int)tensor->stored.scaling, tensor->stored.block_cols,
                      qw_float_bits(tensor->place->matrices[0].matrix_scale));
    }
    table->digest = qw_sha256(text.data, text.size);
    qw_buf_free(&text);
    return QW_OK;
}

static void close_table(qw_table *table) {
    file_table *t = (file_table *)table;
    t->reader->source.close(&t->reader->source);
    free(t->shards.items);
    free(t->first_rows);
    free((void *)t->entries.items);
    free(t->files.items);
    free(t);
}

static qw_status add_entry(file_table *t, const qw_entry *entry, qw_error *err) {
    QW_PUSH(&t->entries, entry);
    t->base.file_bytes += entry->bytes;
    watched_file file = {entry->place.file};
    for (size_t i = 0; i < t->files.count; i++)
        if (t->files.items[i].file == file.file) return QW_OK;
    if (fstat(file_of(t, file.file)->fd, &file.info) != 0)
        return QW_FAIL(err, QW_IO, "%s", strerror(errno));
    QW_PUSH(&t->files, file);
    return QW_OK;
}

static qw_status add_shard(file_table *t, size_t index, qw_error *err) {
    const qw_table_shard *shard = &t->shards.items[index];
    t->first_rows[index + 1] = t->first_rows[index] + shard->tensor.rows;
    if (!qw_reader_reads_rows(&shard->tensor))
        return QW_FAIL(err, QW_UNSUPPORTED, "has a type that qwarm cannot read by rows of %zu",
                       shard->tensor.cols);
    for (size_t i = 0; i < QW_COUNT(shard->entries) && shard->entries[i]; i++)
        QW_TRY(add_entry(t, shard->entries[i], err));
    return QW_OK;
}

qw_status qw_table_open(qw_reader *reader, qw_table_shards shards, qw_ngram_hash hash,
                        qw_table **out, qw_error *err) {
    file_table *t = qw_alloc(1, sizeof *t);
    *t = (file_table){{prefetch_row, read_row, check_files, find_digest, close_table,
                       .width = shards.items[0].tensor.cols, .hash = hash},
                      reader,
                      shards,
                      qw_alloc(shards.count + 1, sizeof *t->first_rows)};
    reader->holders++;
    qw_status st = QW_OK;
    for (size_t i = 0; i < shards.count && st == QW_OK; i++)
        st = qw_catalog_prefix_error(&reader->catalog, shards.items[i].entries[0],
                                     add_shard(t, i, err), err);
    if (st == QW_OK && !qw_ngram_hash_fits(&hash, t->first_rows[shards.count]))
        st = QW_FAIL(err, QW_CORRUPT,
                     "%s: the n-gram table has %zu rows in %zu shards, and its heads do not fit",
                     file_of(t, shards.items[0].entries[0]->place.file)->path,
                     (size_t)t->first_rows[shards.count], shards.count);
    *out = st == QW_OK ? &t->base : NULL;
    if (st != QW_OK) close_table(&t->base);
    return st;
}
