/* How memory is divided among several models. */
#include "runtime/memory_shares.h"
#include "support/check.h"

enum { MAX_MODELS = 8, TRIALS = 20000 };

static qw_memory_demand model(size_t limit_gib, size_t least_gib, size_t full_gib) {
    return (qw_memory_demand){limit_gib * QW_GIB, least_gib * QW_GIB, full_gib * QW_GIB};
}

static void models_that_fit_get_their_whole_contexts(void **state) {
    qw_memory_demand demands[] = {model(80, 24, 28), model(80, 2, 5)};
    qw_memory_share shares[2];
    qw_share_memory(demands, 2, false, shares);
    CHECK(!shares[0].swaps && shares[0].limit_bytes > 60 * QW_GIB);
    CHECK(!shares[1].swaps && shares[1].limit_bytes > 5 * QW_GIB);
    qw_share_memory(demands, 2, true, shares);
    CHECK(shares[0].swaps && shares[0].limit_bytes == 80 * QW_GIB);
    CHECK(shares[1].swaps && shares[1].limit_bytes == 80 * QW_GIB);
}

static void a_small_model_stays_while_two_large_ones_swap(void **state) {
    qw_memory_demand demands[] = {model(32, 24, 28), model(32, 2, 5), model(32, 20, 32)};
    qw_memory_share shares[3];
    qw_share_memory(demands, 3, false, shares);
    CHECK(shares[0].swaps && !shares[1].swaps && shares[2].swaps);
    CHECK(shares[0].limit_bytes == shares[2].limit_bytes);
}

static void a_model_on_the_gpu_does_not_swap_with_one_on_the_host(void **state) {
    qw_memory_demand demands[] = {model(64, 60, 70), model(8, 7, 9)};
    demands[1].dedicated = true;
    qw_memory_share shares[2];
    qw_share_memory(demands, 2, true, shares);
    CHECK(!shares[0].swaps && shares[0].limit_bytes == 64 * QW_GIB);
    CHECK(!shares[1].swaps && shares[1].limit_bytes == 8 * QW_GIB);
}

static size_t draw(uint64_t *seed, size_t below) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (size_t)(*seed >> 24) % below;
}

/* What is taken while `loaded` has its turn, if every model uses all of its share. */
static size_t taken_with(const qw_memory_demand *demands, const qw_memory_share *shares,
                         size_t count, size_t loaded) {
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += shares[i].swaps && i != loaded ? demands[i].kept_bytes : shares[i].limit_bytes;
    return bytes;
}

static void shares_never_exceed_the_limit_and_nothing_swaps_needlessly(void **state) {
    uint64_t seed = 1;
    for (size_t trial = 0; trial < TRIALS; trial++) {
        size_t count = 1 + draw(&seed, MAX_MODELS);
        size_t limit = QW_GIB + draw(&seed, 128 * QW_GIB);
        size_t all_least = 0;
        qw_memory_demand demands[MAX_MODELS];
        for (size_t i = 0; i < count; i++) {
            size_t kept = draw(&seed, 32 * QW_MIB);
            size_t least = kept + draw(&seed, (size_t)QW_GIB << draw(&seed, 7));
            demands[i] = (qw_memory_demand){limit, least, least + draw(&seed, 8 * QW_GIB), kept};
            all_least += least;
        }
        qw_memory_share shares[MAX_MODELS];
        qw_share_memory(demands, count, false, shares);
        size_t swapping = 0;
        for (size_t i = 0; i < count; i++) swapping += shares[i].swaps;
        CHECK(swapping != 1 && (swapping > 0) == (count > 1 && all_least > limit));
        for (size_t i = 0; i < count; i++) {
            CHECK(taken_with(demands, shares, count, i) <= limit);
            if (swapping < count && count > 1)
                CHECK(shares[i].limit_bytes >= demands[i].least_bytes);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(models_that_fit_get_their_whole_contexts),
        cmocka_unit_test(a_small_model_stays_while_two_large_ones_swap),
        cmocka_unit_test(a_model_on_the_gpu_does_not_swap_with_one_on_the_host),
        cmocka_unit_test(shares_never_exceed_the_limit_and_nothing_swaps_needlessly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
