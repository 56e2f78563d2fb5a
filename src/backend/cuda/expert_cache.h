/* expert_cache.h: routed experts that live in the host's pinned memory, and their cache on the GPU.
 *
 * In prefill the GPU does every product, with the kernels that it uses for a whole model. In decode
 * the CPU takes most of the experts that the cache lacks (offload.h). No bit depends on where an
 * expert was. The FFN of a dense model's first layers is an expert that is never cached.
 *
 * The cache is a number of slots. A slot is one allocation that holds an expert of every layer, so
 * the cache shrinks and grows a slot at a time. Experts that a pass needs and that get no slot go
 * to the staging buffers, which have room for one layer. */
#pragma once
#include "backend/cuda/twin.h"

namespace qw {

struct CachedExpert {
    int expert;
    unsigned last_use; /* A value of ExpertSlots::clock. */
};

/* These two are in pinned memory. Kernels use them during a pass, and the host between passes. */
struct ExpertSlots {
    uint8_t *memory[QW_MAX_EXPERTS];
    int count;
    unsigned clock;  /* Counts decode passes. */
    float bus_share; /* Of decode's misses. The CPU takes the rest. */
};

/* Of experts, over all decode passes. */
struct Totals {
    uint64_t used, missed, fetched;
    float owed; /* The fraction of a fetch that bus_share has left over. */
};

struct LayerDirectory {
    CachedExpert slots[QW_MAX_EXPERTS]; /* Every slot holds a different expert. */
    unsigned last_miss[QW_MAX_EXPERTS]; /* [expert]: a value of the clock, or 0. */
    Totals totals;
};

/* One matrix of a layer's experts. */
struct ExpertStack {
    const uint8_t *host;
    uint8_t *staging;
    size_t slot_offset;
    size_t bytes; /* Of one expert. */
};

struct ExpertFetch {
    ExpertStack stacks[QW_FFN_MATRICES];
    const ExpertSlots *slots;
    LayerDirectory *directory;
    Router router;
    int tokens;
    ExpertAddress *addresses; /* [matrix][expert] */
    int *misses;              /* Those to fetch; at [experts], how many there are. */
    Handoff handoff;          /* Without routes, the CPU takes no part. */
};

/* expert_fetch.cu: sets the address of every expert, and fetches those that the tokens chose and
 * the cache lacks, except for the CPU's share. In decode they replace the least recently used. A
 * prefill leaves the cache as it is, since it uses most experts once. */
void launch_expert_fetch(const Launch &launch, const ExpertFetch &fetch);

/* The matrices of a layer's first product, and of its second. */
enum ExpertProduct { EXPANDING, CONTRACTING };

/* All zeros for a model that lies wholly on the GPU. */
struct ExpertCache {
    qw_pages host;
    uint8_t *mapped; /* The same memory, as the GPU addresses it. */
    ExpertSlots *slots;
    LayerDirectory *directories; /* The MTP layer's comes last. */
    void *block;                 /* Holds the next three. */
    uint8_t *staging[QW_FFN_MATRICES];
    ExpertAddress *addresses;
    int *misses;
    size_t slot_bytes;
    size_t room_bytes; /* For the slots and all that `allocate` gives out. */
    cudaStream_t stream;
    cudaEvent_t arrived[2], used[2]; /* [ExpertProduct] */
};

struct Gpu;

/* Lays out `block`, which may be NULL, and returns its size. */
size_t lay_out_staging(Gpu &gpu, void *block);
cudaError_t open_expert_cache(Gpu &gpu);
/* Allocates `host`, and times the bus and the CPU. */
qw_status pin_experts(Gpu &gpu, qw_error *err);
void close_expert_cache(Gpu &gpu);

/* --- Between passes --- */

/* Adds at most `most` slots, while there is room. */
cudaError_t grow_expert_cache(Gpu &gpu, size_t most);
size_t expert_cache_bytes(const Gpu &gpu);
/* Frees slots until `more_bytes` fit in the room, or none is left. */
void fit_expert_cache(Gpu &gpu, size_t more_bytes);
/* For when the GPU is full although the room is not: lowers the room, and frees slots to match. */
void leave_headroom(Gpu &gpu);

/* --- In a pass --- */

/* Enqueues whatever brings the experts that the router's scores choose for these tokens, and
 * returns their matrices. With no tokens it fetches nothing. A dense FFN comes by ExpertStream. */
ExpertTiles fetch_experts(const Gpu &gpu, const Launch &launch, const qw_layer &layer, int tokens);

/* A long prefill uses nearly every expert. The copy engine then brings all that the cache lacks, a
 * layer ahead and without waiting for the router. Each product's staging buffers are refilled as
 * soon as it has run. */
class ExpertStream {
  public:
    ExpertStream() = default;
    /* The pass runs the experts of the first `layers`. */
    ExpertStream(const Gpu &gpu, int tokens, size_t layers);

    bool is_on() const {
        return gpu != nullptr;
    }

    /* Call these around each product of each layer, in order. */
    void await(ExpertProduct product) const;
    void release(ExpertProduct product, const qw_layer &layer) const;

  private:
    void send(ExpertProduct product, size_t layer) const;

    const Gpu *gpu = nullptr;
    size_t layers = 0;
};

} // namespace qw
