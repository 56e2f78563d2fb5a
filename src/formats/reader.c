#include "formats/reader.h"

#include <stdlib.h>

#include "model/codebook.h"

enum { NVFP4_GROUP_COLS = 16 };

/* Some rows of one matrix. */
typedef struct {
    qw_reader *reader;
    const qw_tensor *tensor;
    const qw_matrix_place *matrix;
    size_t first, count;
    qw_error *err;
} row_range;

static row_range range_of(qw_source *source, const qw_tensor *tensor, size_t first, size_t count,
                          qw_error *err) {
    size_t rows = qw_tensor_matrix_rows(tensor);
    return (row_range){(qw_reader *)source, tensor, &tensor->place->matrices[first / rows],
                       first % rows,        count,  err};
}

static qw_status read_bytes(const row_range *r, qw_file_place place, size_t at, size_t size,
                            void *out) {
    return qw_catalog_read(&r->reader->catalog, place, at, size, out, r->err);
}

static qw_status read_rows(const row_range *r, qw_file_place place, size_t row_bytes,
                           uint8_t *out) {
    size_t head = r->tensor->place->interleaved_head;
    size_t parts = qw_max(r->tensor->place->column_parts, 1);
    size_t base = r->matrix->first_row;
    size_t stride = r->tensor->place->record_bytes ? r->tensor->place->record_bytes : row_bytes;
    if (!head && parts == 1 && stride == row_bytes)
        return read_bytes(r, place, (base + r->first) * row_bytes, r->count * row_bytes, out);
    for (size_t row = r->first; row < r->first + r->count; row++, out += row_bytes) {
        size_t stored = row;
        if (head) stored = row - row % head + row % (head / 2) * 2 + row % head / (head / 2);
        size_t index = (base + stored) * parts + r->tensor->place->column_part;
        QW_TRY(read_bytes(r, place, index * stride, row_bytes, out));
    }
    return QW_OK;
}

/* Reads a tile's rows to *scratch, padded with zeros, and moves *scratch past them. */
static qw_status stage_rows(const row_range *r, qw_file_place place, size_t row_bytes,
                            uint8_t **scratch, qw_byte_rows *out) {
    uint8_t *data = *scratch;
    *scratch += QW_TILE_ROWS * row_bytes;
    *out = (qw_byte_rows){data, row_bytes};
    memset(data + r->count * row_bytes, 0, (QW_TILE_ROWS - r->count) * row_bytes);
    return read_rows(r, place, row_bytes, data);
}

static qw_status not_finite(const row_range *r) {
    return QW_FAIL(r->err, QW_CORRUPT, "%s: tensor '%s' holds NaN or infinity",
                   r->reader->catalog.files.items[r->matrix->values.file].path, r->tensor->name);
}

/* Seeds a tensor's checksums with its name and type. Stores that users have depend on the values.
 */
static uint64_t digest_key(const qw_tensor *tensor) {
    qw_layout layout = tensor->stored;
    uint64_t type = qw_coding_bits(layout.coding) | (uint64_t)tensor->converted << 8;
    if (layout.scaling != QW_UNSCALED)
        type |= (uint64_t)layout.coding << 16 | (uint64_t)layout.scaling << 24 |
                (uint64_t)layout.block_cols << 32;
    uint64_t key = qw_checksum(tensor->name, strlen(tensor->name), type).words[0];
    return layout.coding == QW_BF16 ? ~key : key;
}

static void add_to_digest(const row_range *r, size_t first, size_t count, const uint8_t *pieces,
                          size_t piece_bytes) {
    if (qw_tensor_is_mtp(r->tensor)) return;
    uint64_t key = digest_key(r->tensor) + first;
    qw_digest total = {0};
    for (size_t i = 0; i < count; i++) {
        qw_digest sum = qw_checksum(pieces + i * piece_bytes, piece_bytes, key + i);
        total.words[0] += sum.words[0];
        total.words[1] += sum.words[1];
    }
    atomic_fetch_add(&r->reader->digest[0], total.words[0]);
    atomic_fetch_add(&r->reader->digest[1], total.words[1]);
}

/* Where `count` values of this type must lie for widen_in_place: at the end of out. */
static uint8_t *narrow_start(qw_coding type, float *out, size_t count) {
    return (uint8_t *)(out + count) - count * qw_coding_bits(type) / 8;
}

static void widen_in_place(qw_coding type, float *out, size_t count) {
    uint16_t block[256];
    for (size_t done = 0; type != QW_F32 && done < count; done += QW_COUNT(block)) {
        size_t n = qw_min(QW_COUNT(block), count - done);
        memcpy(block, (const char *)out + (count + done) * sizeof *block, n * sizeof *block);
        for (size_t i = 0; i < n; i++)
            out[done + i] =
                type == QW_F16 ? qw_half_to_float(block[i]) : qw_bf16_to_float(block[i]);
    }
}

static qw_status check_finite(const row_range *r, const float *values, size_t count) {
    uint32_t special = 0;
    for (size_t i = 0; i < count; i++)
        special |= (qw_float_bits(values[i]) & 0x7f800000) == 0x7f800000;
    return special ? not_finite(r) : QW_OK;
}

static qw_status reader_read(qw_source *source, const qw_tensor *tensor, size_t first_row,
                             size_t rows, float *out, qw_error *err) {
    row_range r = range_of(source, tensor, first_row, rows, err);
    qw_coding type = tensor->stored.coding;
    size_t count = rows * tensor->cols;
    size_t row_bytes = tensor->cols * qw_coding_bits(type) / 8;
    uint8_t *raw = narrow_start(type, out, count);
    QW_TRY(read_rows(&r, r.matrix->values, row_bytes, raw));
    add_to_digest(&r, first_row, rows, raw, row_bytes);
    widen_in_place(type, out, count);
    return check_finite(&r, out, count);
}

static qw_status read_gguf_tile(const row_range *r, uint8_t *scratch, uint8_t *out) {
    const qw_gguf_type *type = r->tensor->place->gguf_type;
    size_t blocks = r->tensor->cols / type->cols;
    size_t block_bytes = qw_block_bytes(type->layout);
    qw_byte_rows rows;
    QW_TRY(stage_rows(r, r->matrix->values, blocks * type->bytes, &scratch, &rows));
    for (size_t i = 0; i < blocks; i++, rows.data += type->bytes)
        type->repack(rows, out + i * block_bytes);
    return QW_OK;
}

/* Of one row of a block. */
static size_t mlx_scale_bytes(qw_scaling scaling) {
    if (scaling == QW_SCALED_E8M0) return 1;
    return scaling == QW_AFFINE_F32 || scaling == QW_SCALED_E4M3_16 ? 4 : 2;
}

static qw_status read_mlx_tile(const row_range *r, uint8_t *scratch, uint8_t *out) {
    qw_layout layout = r->tensor->stored;
    size_t cols = r->tensor->cols;
    size_t code_bytes = cols * qw_coding_bits(layout.coding) / 8;
    size_t scale_bytes = cols / layout.block_cols * mlx_scale_bytes(layout.scaling);
    qw_byte_rows codes;
    qw_byte_rows scales;
    qw_byte_rows offsets = {0};
    QW_TRY(stage_rows(r, r->matrix->values, code_bytes, &scratch, &codes));
    QW_TRY(stage_rows(r, r->matrix->scales, scale_bytes, &scratch, &scales));
    if (qw_scaling_is_affine(layout.scaling))
        QW_TRY(stage_rows(r, r->matrix->offsets, scale_bytes, &scratch, &offsets));
    qw_repack_mlx(layout, codes, scales, offsets, cols, out);
    return QW_OK;
}

/* Hugging Face's FP8: the tile's rows share out[cols / QW_FP8_BLOCK]. */
static qw_status read_block_scales(const row_range *r, float *out) {
    qw_coding type = r->matrix->scale_type;
    size_t count = qw_div_up(r->tensor->cols, QW_FP8_BLOCK);
    size_t row_bytes = count * qw_coding_bits(type) / 8;
    size_t row = (r->matrix->first_row + r->first) / QW_FP8_BLOCK;
    QW_TRY(read_bytes(r, r->matrix->scales, row * row_bytes, row_bytes,
                      narrow_start(type, out, count)));
    widen_in_place(type, out, count);
    return QW_OK;
}

/* MLX's mxfp8: fills out[16][cols / 32], and uses the memory after that. */
static qw_status read_exponent_scales(const row_range *r, float *out) {
    size_t groups = r->tensor->cols / QW_GROUP_COLS;
    uint8_t *scratch = (uint8_t *)(out + QW_TILE_ROWS * groups);
    qw_byte_rows exponents;
    QW_TRY(stage_rows(r, r->matrix->scales, groups, &scratch, &exponents));
    for (size_t i = 0; i < QW_TILE_ROWS * groups; i++) out[i] = qw_e8m0_to_float(exponents.data[i]);
    return QW_OK;
}

static qw_status read_fp8_tile(const row_range *r, uint8_t *scratch, uint8_t *out) {
    qw_layout layout = r->tensor->stored;
    size_t cols = r->tensor->cols;
    qw_byte_rows codes;
    QW_TRY(stage_rows(r, r->matrix->values, cols, &scratch, &codes));
    float *values = (float *)scratch;
    qw_byte_rows scales = {scratch, 0};
    size_t scale_cols = cols;
    if (r->tensor->place->gguf_type) {
        values[0] = r->matrix->matrix_scale;
    } else if (layout.block_cols == QW_GROUP_COLS) {
        QW_TRY(read_exponent_scales(r, values));
        scales.stride = cols / QW_GROUP_COLS * sizeof *values;
        scale_cols = QW_GROUP_COLS;
    } else {
        QW_TRY(read_block_scales(r, values));
        scale_cols = QW_FP8_BLOCK;
    }
    return qw_repack_fp8(layout, codes.data, scales, scale_cols, cols, out) ? QW_OK : not_finite(r);
}

static void free_buffered(qw_reader *reader) {
    for (size_t i = 0; i < reader->buffered.count; i++)
        qw_int_rows_free(&reader->buffered.items[i]);
    reader->buffered.count = 0;
}

/* GPTQ and AWQ store a matrix transposed, so reading one tile would take a call per column. */
static qw_status reader_begin_rows(qw_source *source, const qw_tensor *tensor, size_t first_row,
                                   size_t rows, qw_error *err) {
    qw_reader *reader = (qw_reader *)source;
    free_buffered(reader);
    if (tensor->place->int_scheme.packing == QW_PACKING_NONE) return QW_OK;
    size_t matrix_rows = qw_tensor_matrix_rows(tensor);
    reader->buffered_matrix = first_row / matrix_rows;
    for (size_t row = first_row, count = 0; row < first_row + rows; row += count) {
        count = qw_min(first_row + rows - row, matrix_rows - row % matrix_rows);
        qw_int_matrix matrix = {tensor->place->int_scheme,
                                tensor->place->matrices[row / matrix_rows], matrix_rows,
                                tensor->cols};
        qw_int_rows read;
        QW_TRY(qw_int_rows_read(&reader->catalog, &matrix, row % matrix_rows, count, &read, err));
        QW_PUSH(&reader->buffered, read);
    }
    return QW_OK;
}

static qw_status read_int_tile(const row_range *r, uint8_t *scratch, uint8_t *out) {
    size_t matrix = (size_t)(r->matrix - r->tensor->place->matrices);
    const qw_int_rows *rows = &r->reader->buffered.items[matrix - r->reader->buffered_matrix];
    if (qw_int_rows_repack(rows, r->first, r->count, r->tensor->stored, scratch, out)) return QW_OK;
    return QW_FAIL(r->err, QW_CORRUPT,
                   "%s: tensor '%s' has asymmetric zero points, but config.json says symmetric",
                   r->reader->catalog.files.items[r->matrix->values.file].path, r->tensor->name);
}

static qw_status repack_tile(const row_range *r, uint8_t *scratch, uint8_t *out) {
    const qw_tensor *tensor = r->tensor;
    if (tensor->stored.coding == QW_FP8)
        QW_TRY(read_fp8_tile(r, scratch, out));
    else if (tensor->place->gguf_type)
        QW_TRY(read_gguf_tile(r, scratch, out));
    else if (tensor->place->int_scheme.packing != QW_PACKING_NONE)
        QW_TRY(read_int_tile(r, scratch, out));
    else
        QW_TRY(read_mlx_tile(r, scratch, out));
    if (tensor->stored.scaling == QW_SCALED_E4M3_16)
        qw_tile_put_matrix_scale(tensor->stored, tensor->cols, r->matrix->matrix_scale, out);
    return qw_tile_is_finite(tensor->stored, tensor->cols, out) ? QW_OK : not_finite(r);
}

static qw_status reader_read_tile(qw_source *source, const qw_tensor *tensor, size_t tile,
                                  uint8_t *out, void *scratch, qw_error *err) {
    size_t first = tile * QW_TILE_ROWS;
    row_range r = range_of(source, tensor, first, qw_min(QW_TILE_ROWS, tensor->rows - first), err);
    QW_TRY(repack_tile(&r, scratch, out));
    add_to_digest(&r, tile, 1, out, qw_tile_bytes(tensor->stored, tensor->cols));
    return QW_OK;
}

/* Floats as they are, or FP8 under the matrix's one scale. */
static bool is_plain(const qw_tensor *tensor) {
    qw_layout layout = tensor->stored;
    return layout.scaling == QW_UNSCALED ||
           (layout.coding == QW_FP8 && layout.block_cols != QW_GROUP_COLS);
}

static bool is_mlx_nvfp4(const qw_tensor *tensor) {
    return tensor->stored.scaling == QW_SCALED_E4M3_16 && !tensor->place->gguf_type;
}

bool qw_reader_reads_rows(const qw_tensor *tensor) {
    size_t block_cols = is_mlx_nvfp4(tensor) ? NVFP4_GROUP_COLS : tensor->stored.block_cols;
    return is_plain(tensor) ||
           (tensor->place->int_scheme.packing == QW_PACKING_NONE &&
            tensor->cols % block_cols == 0 && tensor->cols <= QW_MAX_NGRAM_WIDTH);
}

static qw_status read_plain_row(const row_range *r, float *out) {
    qw_coding type = r->tensor->stored.coding;
    size_t cols = r->tensor->cols;
    uint8_t *raw = narrow_start(type, out, cols);
    QW_TRY(read_rows(r, r->matrix->values, cols * qw_coding_bits(type) / 8, raw));
    if (type != QW_FP8) widen_in_place(type, out, cols);
    for (size_t i = 0; type == QW_FP8 && i < cols; i++) {
        if ((raw[i] & 0x7f) == 0x7f) return not_finite(r);
        out[i] = qw_fp8_to_float(raw[i]) * r->matrix->matrix_scale;
    }
    return check_finite(r, out, cols);
}

/* Not by way of a tile, whose blocks of 64 columns do not divide Flash-Next's rows of 160. */
static qw_status read_nvfp4_row(const row_range *r, float *out) {
    size_t cols = r->tensor->cols;
    uint8_t codes[QW_MAX_NGRAM_WIDTH / 2] = {0};
    uint8_t scales[QW_MAX_NGRAM_WIDTH / NVFP4_GROUP_COLS] = {0};
    QW_TRY(read_rows(r, r->matrix->values, cols / 2, codes));
    QW_TRY(read_rows(r, r->matrix->scales, cols / NVFP4_GROUP_COLS, scales));
    for (size_t i = 0; i < cols; i++) {
        uint8_t scale = scales[i / NVFP4_GROUP_COLS];
        if ((scale & 0x7f) == 0x7f) return not_finite(r);
        out[i] = qw_fp8_to_float(scale) * r->matrix->matrix_scale * qw_codebook_of(QW_FP4).unit *
                 (float)qw_codebook_level(QW_FP4, codes[i / 2] >> i % 2 * 4 & 15);
    }
    return check_finite(r, out, cols);
}

qw_status qw_reader_read_row(qw_reader *reader, const qw_tensor *tensor, size_t row, float *out,
                             qw_error *err) {
    row_range r = range_of(&reader->source, tensor, row, 1, err);
    if (is_plain(tensor)) return read_plain_row(&r, out);
    if (is_mlx_nvfp4(tensor)) return read_nvfp4_row(&r, out);
    /* The row becomes the first of a tile. No scaled layout has more than 2 bytes a value. */
    float scratch[QW_TILE_ROWS * QW_MAX_NGRAM_WIDTH];
    float tile[QW_TILE_ROWS * QW_MAX_NGRAM_WIDTH / 2];
    QW_TRY(repack_tile(&r, (uint8_t *)scratch, (uint8_t *)tile));
    qw_matrix_row(&(qw_matrix){tensor->stored, 1, tensor->cols, (uint8_t *)tile}, 0, out);
    return QW_OK;
}

static qw_digest reader_digest(qw_source *source) {
    qw_reader *reader = (qw_reader *)source;
    return (qw_digest){{atomic_load(&reader->digest[0]), atomic_load(&reader->digest[1])}};
}

static void reader_close(qw_source *source) {
    qw_reader *reader = (qw_reader *)source;
    if (--reader->holders > 0) return;
    qw_catalog_free(&reader->catalog);
    free_buffered(reader);
    free(reader->buffered.items);
    for (size_t i = 0; i < reader->places.count; i++) free(reader->places.items[i]);
    free((void *)reader->places.items);
    free(reader);
}

void qw_reader_init(qw_reader *reader, qw_catalog catalog,
                    qw_status (*find)(qw_source *, qw_tensor *, qw_error *)) {
    *reader = (qw_reader){
        .source = {.find = find,
                   .begin_rows = reader_begin_rows,
                   .read = reader_read,
                   .read_tile = reader_read_tile,
                   .digest = reader_digest,
                   .close = reader_close},
        .holders = 1,
        .catalog = catalog,
    };
}

qw_tensor_place *qw_reader_new_place(qw_reader *reader, const qw_tensor *tensor) {
    qw_tensor_place *place =
        qw_alloc(1, sizeof *place + qw_tensor_matrices(tensor) * sizeof *place->matrices);
    QW_PUSH(&reader->places, place);
    return place;
}
