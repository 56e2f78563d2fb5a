/* Resizes along x and then along y, and rounds to bytes after each. */
#include <math.h>
#include <stdlib.h>

#include "image/bitmap.h"

enum { MAX_PRECISION = 22 };

/* Output i is the sum of `count[i]` inputs from `first[i]` on, times weights[i][tap]. */
typedef struct {
    size_t taps;
    size_t *first, *count;
    int16_t *weights;
    unsigned precision; /* The weights' bits after the point. */
} filter;

static double cubic(double x) {
    x = fabs(x);
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

static filter make_filter(size_t from, size_t to) {
    double scale = (double)from / (double)to;
    double widening = fmax(scale, 1);
    filter f = {(size_t)ceil(2 * widening) * 2 + 1, qw_alloc(to, sizeof(size_t)),
                qw_alloc(to, sizeof(size_t))};
    double *exact = qw_alloc(to * f.taps, sizeof *exact);
    double largest = 0;
    for (size_t i = 0; i < to; i++) {
        double *row = exact + i * f.taps;
        double centre = scale * ((double)i + 0.5);
        double total = 0;
        f.first[i] = (size_t)fmax(centre - 2 * widening + 0.5, 0);
        f.count[i] = qw_min((size_t)(centre + 2 * widening + 0.5), from) - f.first[i];
        for (size_t j = 0; j < f.count[i]; j++)
            total += row[j] = cubic(((double)(f.first[i] + j) - centre + 0.5) * (1 / widening));
        for (size_t j = 0; j < f.count[i]; j++) largest = fmax(largest, row[j] /= total);
    }
    while (f.precision < MAX_PRECISION && lround(ldexp(largest, (int)f.precision + 1)) <= INT16_MAX)
        f.precision++;
    f.weights = qw_alloc(to * f.taps, sizeof *f.weights);
    for (size_t i = 0; i < to * f.taps; i++)
        f.weights[i] = (int16_t)lround(ldexp(exact[i], (int)f.precision));
    free(exact);
    return f;
}

static uint8_t to_byte(int32_t sum, unsigned precision) {
    int32_t value = (sum + (1 << precision >> 1)) >> precision;
    return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value);
}

static void filter_along_x(const filter *f, const qw_bitmap *from, const qw_bitmap *to) {
    uint8_t *restrict out = to->pixels.data;
    for (size_t y = 0; y < to->size.height; y++)
        for (size_t x = 0; x < to->size.width; x++) {
            const uint8_t *in =
                (const uint8_t *)from->pixels.data + (y * from->size.width + f->first[x]) * 3;
            const int16_t *weights = f->weights + x * f->taps;
            int32_t sums[3] = {0};
            for (size_t j = 0; j < f->count[x]; j++)
                for (size_t c = 0; c < 3; c++) sums[c] += weights[j] * in[3 * j + c];
            for (size_t c = 0; c < 3; c++) *out++ = to_byte(sums[c], f->precision);
        }
}

static void filter_along_y(const filter *f, const qw_bitmap *from, const qw_bitmap *to) {
    size_t stride = to->size.width * 3;
    unsigned precision = f->precision;
    int32_t *restrict sums = qw_alloc(stride, sizeof *sums);
    for (size_t y = 0; y < to->size.height; y++) {
        memset(sums, 0, stride * sizeof *sums);
        for (size_t j = 0; j < f->count[y]; j++) {
            const uint8_t *in = (const uint8_t *)from->pixels.data + (f->first[y] + j) * stride;
            int16_t weight = f->weights[y * f->taps + j];
            for (size_t i = 0; i < stride; i++) sums[i] += weight * in[i];
        }
        uint8_t *out = (uint8_t *)to->pixels.data + y * stride;
        for (size_t i = 0; i < stride; i++) out[i] = to_byte(sums[i], precision);
    }
    free(sums);
}

/* `size` differs from the bitmap's along at most one axis. */
static qw_status resize_axis(qw_bitmap *b, qw_extent size, qw_error *err) {
    bool along_x = size.width != b->size.width;
    if (!along_x && size.height == b->size.height) return QW_OK;
    qw_bitmap resized = {size, 3};
    QW_TRY(qw_pages_alloc(size.width * size.height * 3, &resized.pixels, err));
    filter f =
        along_x ? make_filter(b->size.width, size.width) : make_filter(b->size.height, size.height);
    (along_x ? filter_along_x : filter_along_y)(&f, b, &resized);
    free(f.first);
    free(f.count);
    free(f.weights);
    qw_pages_free(&b->pixels);
    *b = resized;
    return QW_OK;
}

qw_status qw_bitmap_resize(qw_bitmap *b, qw_extent size, qw_error *err) {
    QW_TRY(resize_axis(b, (qw_extent){size.width, b->size.height}, err));
    return resize_axis(b, size, err);
}
