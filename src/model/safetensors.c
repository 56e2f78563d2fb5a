#include "model/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json.h"

#define MAX_HEADER_BYTES ((size_t)100000000) /* The format's own limit. */
#define MAX_HEADER_VALUES ((size_t)4000000)
#define MAX_OFFSET ((size_t)1 << 50)

typedef struct {
    char *path;
    int fd;
    qw_json *header;
    size_t data_offset;
} shard;

typedef struct {
    qw_source base;
    QW_ARRAY(shard) shards;
    /* The sum of one checksum per row, so that it depends on neither sharding nor read order. */
    _Atomic uint64_t digest[2];
} reader;

qw_status qw_safetensors_shards(const char *dir, qw_shard_names *out, qw_error *err) {
    *out = (qw_shard_names){0};
    qw_json *index = NULL;
    qw_status st = qw_json_load(dir, QW_SAFETENSORS_INDEX, &index, err);
    if (st == QW_NOT_FOUND) {
        QW_PUSH(out, qw_strdup("model.safetensors"));
        return QW_OK;
    }
    qw_json_member m = qw_json_first(qw_json_get(index, "weight_map"));
    for (; m.key && st == QW_OK; m = qw_json_next(m)) {
        qw_str name = qw_json_text(m.value);
        size_t known = out->count;
        while (known > 0 && !qw_str_is(name, out->items[known - 1])) known--;
        if (name.size == 0 || strcspn(name.data, "/") != name.size)
            st = QW_FAIL(err, QW_INVALID, "%s/%s names no plain file for '%.100s'", dir,
                         QW_SAFETENSORS_INDEX, m.key);
        else if (known == 0)
            QW_PUSH(out, qw_strdup(name.data));
    }
    if (st == QW_OK && out->count == 0)
        st = QW_FAIL(err, QW_INVALID, "%s/%s has no 'weight_map'", dir, QW_SAFETENSORS_INDEX);
    if (st != QW_OK) qw_shard_names_free(out);
    qw_json_free(index);
    return st;
}

void qw_shard_names_free(qw_shard_names *names) {
    for (size_t i = 0; i < names->count; i++) free(names->items[i]);
    free(names->items);
    *names = (qw_shard_names){0};
}

static bool read_offsets(const qw_json *entry, size_t *begin, size_t *end) {
    const qw_json *offsets = qw_json_get(entry, "data_offsets");
    return qw_json_as_size(qw_json_at(offsets, 0), MAX_OFFSET, begin) &&
           qw_json_as_size(qw_json_at(offsets, 1), MAX_OFFSET, end) && *begin <= *end;
}

/* Tensors lie end to end, so their sizes add up to the data's size. */
static qw_status check_extent(const shard *s, size_t file_bytes, qw_error *err) {
    size_t last = 0;
    size_t total = 0;
    for (qw_json_member m = qw_json_first(s->header); m.key; m = qw_json_next(m)) {
        size_t begin = 0;
        size_t end = 0;
        if (strcmp(m.key, "__metadata__") == 0) continue;
        if (!read_offsets(m.value, &begin, &end))
            return QW_FAIL(err, QW_CORRUPT, "tensor '%.100s' has no valid offsets", m.key);
        last = qw_max(last, end);
        total += end - begin;
    }
    if (s->data_offset + last > file_bytes)
        return QW_FAIL(err, QW_CORRUPT, "the file is cut short: it has %zu of its %zu bytes",
                       file_bytes, s->data_offset + last);
    if (total != last)
        return QW_FAIL(err, QW_CORRUPT, "the tensors' offsets overlap or leave gaps");
    return QW_OK;
}

static qw_status read_header(shard *s, qw_error *err) {
    struct stat info;
    s->fd = open(s->path, O_RDONLY | O_CLOEXEC);
    if (s->fd < 0 && errno == ENOENT) return QW_FAIL(err, QW_NOT_FOUND, "the file is missing");
    if (s->fd < 0 || fstat(s->fd, &info) < 0) return QW_FAIL(err, QW_IO, "%s", strerror(errno));
    uint64_t size = 0;
    int failure = qw_read_at(s->fd, 0, &size, sizeof size);
    if (!failure && memcmp(&size, "version ", sizeof size) == 0)
        return QW_FAIL(err, QW_CORRUPT, "this is a Git LFS pointer; run 'git lfs pull'");
    if (!failure && size > MAX_HEADER_BYTES)
        return QW_FAIL(err, QW_CORRUPT, "this is no safetensors file: its header size is invalid");
    qw_buf text = {0};
    if (!failure) failure = qw_read_at(s->fd, sizeof size, qw_buf_extend(&text, size), size);
    qw_status st = QW_OK;
    if (failure == ENODATA)
        st = QW_FAIL(err, QW_CORRUPT, "the file is cut short inside its header");
    else if (failure)
        st = QW_FAIL(err, QW_IO, "%s", strerror(failure));
    else if ((st = qw_json_parse(qw_buf_str(&text), MAX_HEADER_VALUES, &s->header, err)) != QW_OK)
        qw_error_prefix(err, "damaged header");
    qw_buf_free(&text);
    s->data_offset = sizeof size + size;
    return st == QW_OK ? check_extent(s, (size_t)info.st_size, err) : st;
}

static const qw_json *find_entry(const reader *r, qw_tensor *tensor) {
    static const char *const PREFIXES[] = {"model.language_model.", "model.", ""};
    const qw_json *entry = NULL;
    for (size_t p = 0; p < QW_COUNT(PREFIXES) && !entry; p++) {
        char *name = qw_format("%s%s", PREFIXES[p], tensor->name);
        for (size_t i = 0; i < r->shards.count && !entry; i++) {
            entry = qw_json_get(r->shards.items[i].header, name);
            tensor->file = i;
        }
        free(name);
    }
    return entry;
}

static bool has_shape(const qw_json *dims, const qw_tensor *tensor) {
    /* Dimensions of 1 say nothing about the layout: a convolution is [channels, 1, taps]. */
    size_t wanted[] = {tensor->rows, tensor->cols};
    size_t next = tensor->rows == 1 ? 1 : 0;
    for (size_t i = 0; i < qw_json_length(dims); i++) {
        size_t dim = 0;
        if (!qw_json_as_size(qw_json_at(dims, i), MAX_OFFSET, &dim)) return false;
        if (next < 2 && dim == wanted[next])
            next++;
        else if (dim != 1)
            return false;
    }
    return next == 2;
}

static qw_status check_entry(const qw_json *entry, qw_tensor *tensor, qw_error *err) {
    qw_str type = qw_json_get_text(entry, "dtype");
    tensor->stored = qw_plain_layout(qw_str_is(type, "BF16")  ? QW_BF16
                                     : qw_str_is(type, "F16") ? QW_F16
                                                              : QW_F32);
    if (tensor->stored.coding == QW_F32 && !qw_str_is(type, "F32"))
        return QW_FAIL(err, QW_UNSUPPORTED, "has type %.20s; qwarm reads BF16, F16 and F32",
                       type.data);
    qw_json *dims = qw_json_get(entry, "shape");
    if (!has_shape(dims, tensor))
        return QW_FAIL(err, QW_CORRUPT, "has shape %.80s, and config.json implies %zu by %zu",
                       json_object_to_json_string_ext(dims, JSON_C_TO_STRING_PLAIN), tensor->rows,
                       tensor->cols);
    size_t end = 0;
    size_t bytes = tensor->rows * tensor->cols * qw_coding_bits(tensor->stored.coding) / 8;
    if (!read_offsets(entry, &tensor->offset, &end) || end - tensor->offset != bytes)
        return QW_FAIL(err, QW_CORRUPT, "has offsets that do not span its %zu bytes", bytes);
    return QW_OK;
}

static qw_status reader_find(qw_source *source, qw_tensor *tensor, qw_error *err) {
    const reader *r = (reader *)source;
    const qw_json *entry = find_entry(r, tensor);
    if (!entry)
        return QW_FAIL(err, QW_CORRUPT, "tensor '%s' is missing from %s%s", tensor->name,
                       r->shards.items[0].path, r->shards.count > 1 ? " and the other shards" : "");
    qw_status st = check_entry(entry, tensor, err);
    if (st != QW_OK)
        qw_error_prefix(err, "%s: tensor '%s'", r->shards.items[tensor->file].path, tensor->name);
    return st;
}

static void add_to_digest(reader *r, const qw_tensor *tensor, size_t first_row, size_t rows,
                          const uint8_t *raw, size_t row_bytes) {
    uint64_t key =
        qw_checksum(tensor->name, strlen(tensor->name), qw_coding_bits(tensor->stored.coding))
            .words[0];
    if (tensor->stored.coding == QW_BF16) key = ~key;
    for (size_t row = 0; row < rows; row++) {
        qw_digest sum = qw_checksum(raw + row * row_bytes, row_bytes, key + first_row + row);
        atomic_fetch_add(&r->digest[0], sum.words[0]);
        atomic_fetch_add(&r->digest[1], sum.words[1]);
    }
}

/* Widens 16-bit values that lie in the second half of out. */
static void widen_in_place(qw_coding format, float *out, size_t count) {
    uint16_t block[256];
    for (size_t done = 0; done < count; done += QW_COUNT(block)) {
        size_t n = qw_min(QW_COUNT(block), count - done);
        memcpy(block, (const char *)out + (count + done) * sizeof *block, n * sizeof *block);
        for (size_t i = 0; i < n; i++)
            out[done + i] =
                format == QW_F16 ? qw_half_to_float(block[i]) : qw_bf16_to_float(block[i]);
    }
}

static qw_status reader_read(qw_source *source, const qw_tensor *tensor, size_t first_row,
                             size_t rows, float *out, qw_error *err) {
    reader *r = (reader *)source;
    const shard *s = &r->shards.items[tensor->file];
    size_t count = rows * tensor->cols;
    size_t row_bytes = tensor->cols * qw_coding_bits(tensor->stored.coding) / 8;
    uint8_t *raw = (uint8_t *)(out + count) - rows * row_bytes;
    int failure = qw_read_at(s->fd, s->data_offset + tensor->offset + first_row * row_bytes, raw,
                             rows * row_bytes);
    if (failure) return QW_FAIL(err, QW_IO, "cannot read %s: %s", s->path, strerror(failure));
    add_to_digest(r, tensor, first_row, rows, raw, row_bytes);
    if (tensor->stored.coding != QW_F32) widen_in_place(tensor->stored.coding, out, count);
    uint32_t not_finite = 0;
    for (size_t i = 0; i < count; i++)
        not_finite |= (qw_float_bits(out[i]) & 0x7f800000) == 0x7f800000;
    if (not_finite)
        return QW_FAIL(err, QW_CORRUPT, "%s: tensor '%s' holds NaN or infinity", s->path,
                       tensor->name);
    return QW_OK;
}

static qw_digest reader_digest(qw_source *source) {
    reader *r = (reader *)source;
    return (qw_digest){{atomic_load(&r->digest[0]), atomic_load(&r->digest[1])}};
}

static void reader_close(qw_source *source) {
    reader *r = (reader *)source;
    for (size_t i = 0; i < r->shards.count; i++) {
        shard *s = &r->shards.items[i];
        if (s->fd >= 0) close(s->fd);
        qw_json_free(s->header);
        free(s->path);
    }
    free(r->shards.items);
    free(r);
}

qw_status qw_safetensors_open(const char *dir, qw_source **out, qw_error *err) {
    *out = NULL;
    qw_shard_names names;
    QW_TRY(qw_safetensors_shards(dir, &names, err));
    reader *r = qw_alloc(1, sizeof *r);
    r->base = (qw_source){
        .find = reader_find, .read = reader_read, .digest = reader_digest, .close = reader_close};
    qw_status st = QW_OK;
    for (size_t i = 0; i < names.count && st == QW_OK; i++) {
        QW_PUSH(&r->shards, (shard){.path = qw_format("%s/%s", dir, names.items[i]), .fd = -1});
        st = read_header(&r->shards.items[i], err);
        if (st != QW_OK) qw_error_prefix(err, "%s", r->shards.items[i].path);
    }
    qw_shard_names_free(&names);
    if (st == QW_OK)
        *out = &r->base;
    else
        reader_close(&r->base);
    return st;
}
