/* The memory plan for a GPU that shares the host's memory, as a DGX Spark's does. */
#include "model/random.h"
#include "runtime/placement.h"
#include "support/check.h"

/* A CPU back end stands in for the GPU, as only its sizes matter. */
static size_t context_with(bool shares_memory, size_t available_gib, qw_room *room) {
    qw_runtime_config config = qw_runtime_config_default();
    config.threads = 1;
    qw_model_files files = {.is_random = true};
    qw_machine_memory host = {120 * QW_GIB, available_gib * QW_GIB};
    qw_engine_setup setup;
    qw_fit fit;
    qw_error err;
    CHECK_OK(qw_random_model("122B-A10B", &files.shape, &files.source, &err));
    qw_engine_setup_init(&setup, &config, &files, host);
    CHECK_OK(qw_fit_to_backend(&setup, QW_BACKEND_CPU, &fit, &err));

    qw_weight_arena arena = {0};
    qw_backend gpu = *setup.backend;
    gpu.arena = &arena;
    gpu.shares_memory = shares_memory;
    gpu.device_bytes = host.available_bytes;
    qw_memory_inputs inputs = {&config, host, setup.weights, &gpu, 6400};
    size_t context = qw_context_that_fits(&inputs);
    *room = qw_room_of(&inputs);
    qw_engine_setup_close(&setup);
    qw_model_files_close(&files);
    return context;
}

static void the_hosts_buffers_and_other_programs_count_against_it(void **state) {
    qw_room room;
    CHECK(context_with(true, 110, &room) == 262144);
    CHECK(context_with(true, 60, &room) == 0); /* The weights take 64 GiB. */
    size_t dedicated = context_with(false, 68, &room);
    CHECK(room.dedicated);
    size_t shared = context_with(true, 68, &room);
    CHECK(!room.dedicated && room.bytes == 68 * QW_GIB);
    /* At least one snapshot, which is as large as 6,400 tokens, is held on the host. */
    CHECK(shared > 0 && shared + 6400 < dedicated);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_hosts_buffers_and_other_programs_count_against_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
