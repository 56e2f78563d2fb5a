/* Lane 4 g + t holds parts of rows g and g + 8 of A and of the sums, and of column g of B. */
#include "tensor_cores.h"

#include "language.h"

namespace simt {
namespace {

using Eight = float __attribute__((vector_size(32)));

template <int DEPTH, int COLS>
void accumulate(Product **lanes, const float (&a)[16][DEPTH], const float (&b)[DEPTH][COLS],
                int cols = COLS) {
    for (int j = 0; j < cols / 8; j++)
        for (int g = 0; g < 8; g++) {
            Eight sums[2] = {};
            for (int k = 0; k < DEPTH; k++) {
                Eight row;
                memcpy(&row, &b[k][8 * j], sizeof row);
                sums[0] += a[g][k] * row;
                sums[1] += a[g + 8][k] * row;
            }
            for (int t = 0; t < 4; t++)
                for (int i = 0; i < 4; i++)
                    lanes[4 * g + t]->sums[4 * j + i] += sums[i / 2][2 * t + i % 2];
        }
}

float half_of(unsigned pair, int index) {
    return std::bit_cast<half>(uint16_t(pair >> 16 * index));
}

void gather_a(Product **lanes, float (&a)[16][16]) {
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 8; i++)
            a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i / 4 * 8 + i % 2] =
                half_of(lanes[lane]->a[i / 2], i % 2);
}

/* Eight halves of an operand whose rows have 128 bytes, and the swizzle of that width. */
const half *chunk_of(uint64_t descriptor, int row, int chunk) {
    if (descriptor >> 62 != 1) fail("a descriptor has another swizzle");
    unsigned stride = unsigned(descriptor >> 32 & 0x3fff) * 16;
    unsigned at =
        unsigned(descriptor & 0x3fff) * 16 + row / 8 * stride + row % 8 * 128 + chunk * 16;
    return static_cast<half *>(shared_pointer(at ^ (at >> 3 & 0x70), 16, 16));
}

} // namespace

void mma(Product **lanes) {
    float a[16][16];
    float b[16][8];
    gather_a(lanes, a);
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++)
            b[lane % 4 * 2 + i / 2 * 8 + i % 2][lane / 4] = half_of(lanes[lane]->b[i / 2], i % 2);
    accumulate(lanes, a, b);
}

void wgmma(Product **lanes) {
    const Product &p = *lanes[0];
    float a[16][16];
    float b[16][128];
    if (p.b_is_transposed && p.cols != 64) fail("a transposed operand is not one panel wide");
    if (p.a) gather_a(lanes, a);
    for (int i = 0; i < 32 && !p.a; i++) {
        const half *chunk = chunk_of(p.a_descriptor, place.warp % 4 * 16 + i / 2, i % 2);
        for (int j = 0; j < 8; j++) a[i / 2][i % 2 * 8 + j] = chunk[j];
    }
    for (int i = 0; i < 2 * p.cols; i++) {
        if (p.b_is_transposed) {
            const half *chunk = chunk_of(p.b_descriptor, i / 8, i % 8);
            for (int j = 0; j < 8; j++) b[i / 8][i % 8 * 8 + j] = chunk[j];
        } else {
            const half *chunk = chunk_of(p.b_descriptor, i / 2, i % 2);
            for (int j = 0; j < 8; j++) b[i % 2 * 8 + j][i / 2] = chunk[j];
        }
    }
    accumulate(lanes, a, b, p.cols);
}

/* Lane 8 m + r names row r of matrix m. */
void load_matrices(MatrixLoad **lanes) {
    const uint16_t *rows[32];
    for (int lane = 0; lane < 32; lane++)
        rows[lane] = static_cast<uint16_t *>(shared_pointer(lanes[lane]->address, 16, 16));
    for (int lane = 0; lane < 32; lane++)
        for (int m = 0; m < 4; m++) {
            auto at = [&](int col) -> unsigned {
                return lanes[0]->transposed ? rows[8 * m + col][lane / 4]
                                            : rows[8 * m + lane / 4][col];
            };
            lanes[lane]->out[m] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
        }
}

} // namespace simt
