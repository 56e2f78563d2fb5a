#include "formats/gguf_header.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/units.h"
#include "formats/gguf_types.h"

/* Qwen3.5's header has about 11 MB, 60 keys and 1,000 tensors. */
#define MAX_HEADER_BYTES (128 * QW_MIB)
#define MAX_BYTES ((size_t)1 << 50)
#define READ_BYTES (256 * QW_KIB)
enum { MAX_KEYS = 65536, MAX_TENSORS = 65536, MAX_NAME_BYTES = 256, MAX_DIMS = 4, MAX_NESTING = 8 };

enum { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64, VALUE_TYPES };
static const uint8_t VALUE_BYTES[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

typedef struct {
    const qw_model_file *file;
    qw_buf *bytes; /* The start of the file, read as far as needed. */
    size_t at;
    qw_error *err;
} cursor;

static qw_status cut_short(const cursor *c) {
    return QW_FAIL(c->err, QW_CORRUPT, "the file is cut short inside its header, or damaged there");
}

/* Moves past `count` items of `size` bytes, and reads the file that far. */
static qw_status skip(cursor *c, size_t count, size_t size) {
    if (count > (c->file->bytes - c->at) / size) return cut_short(c);
    c->at += count * size;
    size_t have = c->bytes->size;
    if (c->at <= have) return QW_OK;
    if (c->at > MAX_HEADER_BYTES)
        return QW_FAIL(c->err, QW_CORRUPT, "the header is larger than %s",
                       qw_format_bytes(MAX_HEADER_BYTES).text);
    size_t more = qw_min(qw_round_up(c->at, READ_BYTES), c->file->bytes) - have;
    int failure = qw_read_at(c->file->fd, have, qw_buf_extend(c->bytes, more), more);
    if (failure == ENODATA) return cut_short(c);
    return failure ? QW_FAIL(c->err, QW_IO, "%s", strerror(failure)) : QW_OK;
}

static qw_status read_integer(cursor *c, size_t size, size_t *out) {
    QW_TRY(skip(c, 1, size));
    *out = 0;
    memcpy(out, c->bytes->data + c->at - size, size);
    return QW_OK;
}

/* Leaves the cursor just after the string. */
static qw_status skip_string(cursor *c, size_t *size) {
    QW_TRY(read_integer(c, 8, size));
    return skip(c, *size, 1);
}

static qw_status skip_elements(cursor *c, size_t type, size_t count, int depth) {
    if (type >= VALUE_TYPES)
        return QW_FAIL(c->err, QW_CORRUPT, "a value has the unknown type %zu", type);
    if (VALUE_BYTES[type]) return skip(c, count, VALUE_BYTES[type]);
    if (depth > MAX_NESTING) return QW_FAIL(c->err, QW_CORRUPT, "arrays are nested too deeply");
    if (count > (c->file->bytes - c->at) / 8) return cut_short(c);
    for (size_t i = 0; i < count; i++) {
        size_t inner = U8; /* A string is laid out as an array of bytes, without the type. */
        size_t size = 0;
        if (type == ARRAY) QW_TRY(read_integer(c, 4, &inner));
        QW_TRY(read_integer(c, 8, &size));
        QW_TRY(skip_elements(c, inner, size, depth + 1));
    }
    return QW_OK;
}

static qw_status read_value(cursor *c, qw_gguf_header *header) {
    qw_gguf_value value = {.count = 1};
    size_t type = 0;
    QW_TRY(skip_string(c, &value.key_size));
    value.key_at = c->at - value.key_size;
    QW_TRY(read_integer(c, 4, &type));
    if (type == ARRAY) {
        QW_TRY(read_integer(c, 4, &type));
        QW_TRY(read_integer(c, 8, &value.count));
    }
    value.type = (uint32_t)type;
    value.at = c->at;
    QW_TRY(skip_elements(c, type, value.count, 0));
    QW_PUSH(&header->values, value);
    return QW_OK;
}

static qw_status measure(qw_entry *entry, const qw_gguf_type *type, qw_error *err) {
    size_t count = 1;
    for (size_t i = 0; i < entry->rank; i++)
        if (__builtin_mul_overflow(count, entry->dims[i], &count) || count > MAX_BYTES)
            return QW_FAIL(err, QW_CORRUPT, "tensor '%s' is impossibly large", entry->name);
    if (entry->place.offset > MAX_BYTES)
        return QW_FAIL(err, QW_CORRUPT, "tensor '%s' has no valid offset", entry->name);
    if (!type || type->bytes == 0) return QW_OK;
    if (qw_entry_last_dim(entry) % type->cols != 0)
        return QW_FAIL(err, QW_CORRUPT, "the rows of tensor '%s' are not whole blocks of %s",
                       entry->name, type->name);
    entry->bytes = count / type->cols * type->bytes;
    return QW_OK;
}

static qw_status read_tensor(cursor *c, qw_catalog *catalog) {
    size_t size = 0;
    QW_TRY(skip_string(c, &size));
    if (size > MAX_NAME_BYTES)
        return QW_FAIL(c->err, QW_CORRUPT, "a tensor's name has %zu bytes", size);
    char *name = qw_format("%.*s", (int)size, c->bytes->data + c->at - size);
    qw_entry *entry = qw_catalog_add_entry(
        catalog, (qw_entry){.name = name, .place.file = catalog->files.count - 1});
    QW_TRY(read_integer(c, 4, &entry->rank));
    if (entry->rank > MAX_DIMS)
        return QW_FAIL(c->err, QW_CORRUPT, "tensor '%s' has %zu dimensions", entry->name,
                       entry->rank);
    for (size_t i = entry->rank; i > 0; i--) QW_TRY(read_integer(c, 8, &entry->dims[i - 1]));
    size_t number = 0;
    QW_TRY(read_integer(c, 4, &number));
    QW_TRY(read_integer(c, 8, &entry->place.offset));
    const qw_gguf_type *type = qw_gguf_type_of((uint32_t)number);
    if (type)
        snprintf(entry->type, sizeof entry->type, "%s", type->name);
    else
        snprintf(entry->type, sizeof entry->type, "number %u", (unsigned)number);
    return measure(entry, type, c->err);
}

static qw_status read_counts(cursor *c, size_t *tensors, size_t *keys) {
    size_t version = 0;
    if (c->file->bytes >= 4) QW_TRY(skip(c, 4, 1));
    if (!qw_str_starts(qw_buf_str(c->bytes), "GGUF"))
        return QW_FAIL(
            c->err, QW_UNSUPPORTED,
            "this is not a GGUF file; for safetensors, give the folder with config.json");
    QW_TRY(read_integer(c, 4, &version));
    if (version != 0 && version % 0x1000000 == 0)
        return QW_FAIL(c->err, QW_UNSUPPORTED, "the file is big-endian");
    if (version != 2 && version != 3)
        return QW_FAIL(c->err, QW_UNSUPPORTED, "GGUF version %zu: qwarm reads 2 and 3", version);
    QW_TRY(read_integer(c, 8, tensors));
    QW_TRY(read_integer(c, 8, keys));
    if (*tensors <= MAX_TENSORS && *keys <= MAX_KEYS) return QW_OK;
    return QW_FAIL(c->err, QW_CORRUPT, "the header is damaged: it claims %zu tensors and %zu keys",
                   *tensors, *keys);
}

qw_status qw_gguf_header_read(qw_catalog *catalog, qw_gguf_header *out, qw_error *err) {
    *out = (qw_gguf_header){0};
    cursor c = {&catalog->files.items[catalog->files.count - 1], &out->bytes, 0, err};
    size_t first = catalog->entries.count;
    size_t tensors = 0;
    size_t keys = 0;
    QW_TRY(read_counts(&c, &tensors, &keys));
    if (first + tensors > MAX_TENSORS)
        return QW_FAIL(err, QW_CORRUPT, "the parts have more than %d tensors", MAX_TENSORS);
    for (size_t i = 0; i < keys; i++) QW_TRY(read_value(&c, out));
    for (size_t i = 0; i < tensors; i++) QW_TRY(read_tensor(&c, catalog));
    size_t alignment = 32;
    QW_TRY(qw_gguf_read_size(out, "general.alignment", 1, QW_GIB, &alignment, err));
    for (size_t i = first; i < catalog->entries.count; i++)
        catalog->entries.items[i].place.offset += qw_round_up(c.at, alignment);
    return qw_catalog_check_extents(catalog, first, err);
}

void qw_gguf_header_free(qw_gguf_header *header) {
    qw_buf_free(&header->bytes);
    free(header->values.items);
    *header = (qw_gguf_header){0};
}

const qw_gguf_value *qw_gguf_get(const qw_gguf_header *header, const char *key) {
    for (size_t i = 0; i < header->values.count; i++) {
        const qw_gguf_value *value = &header->values.items[i];
        if (qw_str_is((qw_str){header->bytes.data + value->key_at, value->key_size}, key))
            return value;
    }
    return NULL;
}

double qw_gguf_number(const qw_gguf_header *header, const qw_gguf_value *value, size_t index) {
    if (!value || index >= value->count || VALUE_BYTES[value->type] == 0) return (double)NAN;
    size_t size = VALUE_BYTES[value->type];
    union {
        uint64_t bits;
        int8_t i8;
        int16_t i16;
        int32_t i32;
        int64_t i64;
        float f32;
        double f64;
    } number = {0};
    memcpy(&number, header->bytes.data + value->at + index * size, size);
    switch (value->type) {
    case I8: return number.i8;
    case I16: return number.i16;
    case I32: return number.i32;
    case I64: return (double)number.i64;
    case F32: return (double)number.f32;
    case F64: return number.f64;
    default: return (double)number.bits;
    }
}

qw_gguf_strings qw_gguf_strings_of(const qw_gguf_header *header, const char *key) {
    const qw_gguf_value *value = qw_gguf_get(header, key);
    if (!value || value->type != STRING) return (qw_gguf_strings){0};
    return (qw_gguf_strings){header->bytes.data + value->at, value->count};
}

qw_str qw_gguf_next_string(qw_gguf_strings *strings) {
    if (strings->left == 0) return QW_STR("");
    qw_str text = {strings->next + sizeof text.size, 0};
    memcpy(&text.size, strings->next, sizeof text.size);
    *strings = (qw_gguf_strings){text.data + text.size, strings->left - 1};
    return text;
}

qw_str qw_gguf_text(const qw_gguf_header *header, const char *key) {
    qw_gguf_strings strings = qw_gguf_strings_of(header, key);
    return qw_gguf_next_string(&strings);
}

static double single_number(const qw_gguf_header *header, const qw_gguf_value *value) {
    return value->count == 1 ? qw_gguf_number(header, value, 0) : (double)NAN;
}

qw_status qw_gguf_read_size(const qw_gguf_header *header, const char *key, size_t min, size_t max,
                            size_t *out, qw_error *err) {
    const qw_gguf_value *value = qw_gguf_get(header, key);
    if (!value) return QW_OK;
    double number = single_number(header, value);
    assert(max <= MAX_BYTES); /* Exact as a double. */
    if (!(number >= (double)min && number <= (double)max && number == floor(number)))
        return QW_FAIL(err, QW_INVALID, "'%s' must be a whole number from %zu to %zu", key, min,
                       max);
    *out = (size_t)number;
    return QW_OK;
}

qw_status qw_gguf_read_float(const qw_gguf_header *header, const char *key, double min, double max,
                             float *out, qw_error *err) {
    const qw_gguf_value *value = qw_gguf_get(header, key);
    if (!value) return QW_OK;
    double number = single_number(header, value);
    if (!(number >= min && number <= max))
        return QW_FAIL(err, QW_INVALID, "'%s' must be a number from %g to %g", key, min, max);
    *out = (float)number;
    return QW_OK;
}

qw_status qw_gguf_read_words(const qw_gguf_header *header, const char *key, size_t count,
                             uint64_t *out, qw_error *err) {
    const qw_gguf_value *value = qw_gguf_get(header, key);
    if (!value || value->count != count || (value->type != U64 && value->type != I64))
        return QW_FAIL(err, QW_INVALID, "'%s' must list %zu 64-bit integers", key, count);
    memcpy(out, header->bytes.data + value->at, count * sizeof *out);
    return QW_OK;
}
