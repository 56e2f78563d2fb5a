/* The limit on the memory of all requests together. */
#include "api/request_memory.h"
#include "support/check.h"

static bool resize(qw_reservation *reservation, size_t mebibytes) {
    qw_error err;
    return qw_reservation_resize(reservation, mebibytes * QW_MIB, &err) == QW_OK;
}

static void a_request_is_refused_until_others_release_enough(void **state) {
    qw_request_memory *memory = qw_request_memory_create(10 * QW_MIB);
    qw_reservation a = {memory};
    qw_reservation b = {memory};
    CHECK(resize(&a, 6) && resize(&b, 4));
    CHECK(!resize(&b, 5) && b.bytes == 4 * QW_MIB);
    CHECK(resize(&a, 5) && resize(&b, 5));
    qw_reservation_release(&a);
    CHECK(resize(&b, 9) && !resize(&a, 2));
    qw_request_memory_free(memory);
}

static void a_lone_request_may_exceed_the_limit_and_small_ones_still_fit(void **state) {
    qw_request_memory *memory = qw_request_memory_create(10 * QW_MIB);
    qw_reservation large = {memory};
    qw_reservation small = {memory};
    qw_error err;
    CHECK(qw_reservation_resize(&small, 100 * QW_KIB, &err) == QW_OK);
    CHECK(resize(&large, 50));
    CHECK(qw_reservation_resize(&small, 256 * QW_KIB, &err) == QW_OK);
    CHECK(qw_reservation_check(&small, 257 * QW_KIB, &err) == QW_BUSY);
    qw_request_memory_free(memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_is_refused_until_others_release_enough),
        cmocka_unit_test(a_lone_request_may_exceed_the_limit_and_small_ones_still_fit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
