#include "support/emulated/tiles.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Palette 1, the only one. */
enum { TILES = 8, MAX_ROWS = 16, MAX_ROW_BYTES = 64 };

/* Where the fields lie in the 64 bytes of a configuration. They have room for 16 tiles. */
enum { ROW_BYTES_AT = 16, ROWS_AT = 48, CONFIG_SLOTS = 16 };

typedef struct {
    size_t rows, row_bytes;
    bool written;
    uint8_t data[MAX_ROWS][MAX_ROW_BYTES];
} tile_register;

static _Thread_local struct {
    bool configured;
    size_t products;
    tile_register tiles[TILES];
} unit;

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : (fprintf(stderr, "%s needs %s\n", __func__, #condition), abort()))

void emulated_tile_loadconfig(const void *config) {
    const uint8_t *bytes = config;
    REQUIRE(bytes[0] == 1);
    /* The row to restart at after an interrupt, and then reserved bytes. */
    for (size_t i = 1; i < ROW_BYTES_AT; i++) REQUIRE(bytes[i] == 0);
    for (size_t i = 0; i < CONFIG_SLOTS; i++) {
        size_t row_bytes = bytes[ROW_BYTES_AT + 2 * i] + 256U * bytes[ROW_BYTES_AT + 2 * i + 1];
        size_t rows = bytes[ROWS_AT + i];
        REQUIRE(rows <= MAX_ROWS && row_bytes <= MAX_ROW_BYTES);
        REQUIRE((rows == 0) == (row_bytes == 0));
        REQUIRE(i < TILES || rows == 0);
        if (i < TILES) unit.tiles[i] = (tile_register){.rows = rows, .row_bytes = row_bytes};
    }
    unit.configured = true;
}

void emulated_tile_release(void) {
    unit.configured = false;
}

static tile_register *usable(int tile) {
    REQUIRE(unit.configured);
    REQUIRE(tile >= 0 && tile < TILES);
    REQUIRE(unit.tiles[tile].rows > 0 && unit.tiles[tile].row_bytes % 4 == 0);
    return &unit.tiles[tile];
}

void emulated_tile_zero(int tile) {
    tile_register *t = usable(tile);
    memset(t->data, 0, sizeof t->data);
    t->written = true;
}

void emulated_tile_load(int tile, const void *base, size_t stride) {
    emulated_tile_zero(tile);
    tile_register *t = usable(tile);
    for (size_t row = 0; row < t->rows; row++)
        memcpy(t->data[row], (const char *)base + row * stride, t->row_bytes);
}

void emulated_tile_store(int tile, void *base, size_t stride) {
    const tile_register *t = usable(tile);
    REQUIRE(t->written);
    for (size_t row = 0; row < t->rows; row++)
        memcpy((char *)base + row * stride, t->data[row], t->row_bytes);
}

void emulated_tile_dpbsud(int sums, int left, int right) {
    REQUIRE(sums != left && sums != right && left != right);
    tile_register *c = usable(sums);
    const tile_register *a = usable(left);
    const tile_register *b = usable(right);
    REQUIRE(a->written && b->written && c->written);
    REQUIRE(c->rows == a->rows && c->row_bytes == b->row_bytes && a->row_bytes == 4 * b->rows);
    for (size_t row = 0; row < c->rows; row++)
        for (size_t at = 0; at < c->row_bytes; at += 4) {
            int32_t sum = 0;
            memcpy(&sum, &c->data[row][at], sizeof sum);
            for (size_t k = 0; k < a->row_bytes; k++)
                sum += (int8_t)a->data[row][k] * b->data[k / 4][at + k % 4];
            memcpy(&c->data[row][at], &sum, sizeof sum);
        }
    unit.products++;
}

bool emulated_tiles_configured(void) {
    return unit.configured;
}

size_t emulated_tile_products(void) {
    return unit.products;
}
