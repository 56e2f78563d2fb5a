/* tiles.h: AMX's tile instructions in plain C, with a thread's own registers. Whatever would fault
 * on the processor aborts, and so does reading a register that nothing was put in. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

void emulated_tile_loadconfig(const void *config);
void emulated_tile_release(void);
void emulated_tile_zero(int tile);
void emulated_tile_load(int tile, const void *base, size_t stride);
void emulated_tile_store(int tile, void *base, size_t stride);
/* sums += left * right, of signed and unsigned bytes. */
void emulated_tile_dpbsud(int sums, int left, int right);

/* Of the calling thread. */
bool emulated_tiles_configured(void);
size_t emulated_tile_products(void);
