/* Memory limits, read from made-up /proc and /sys files. */
#include <ftw.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "base/machine.h"
#include "engine/engine.h"
#include "support/check.h"

static void put(const char *root, const char *dir, const char *name, const char *text) {
    char *folder = qw_format("%s/%s", root, dir);
    char *path = qw_format("%s/%s", folder, name);
    CHECK(qw_make_dirs(folder, 0700) == 0);
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
    free(path);
    free(folder);
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *place) {
    return remove(path);
}

static void the_lowest_cgroup_limit_applies(void **state) {
    char root[] = "/tmp/qwarm-test-XXXXXX";
    CHECK(mkdtemp(root));
    put(root, "proc", "meminfo", "MemTotal:  8000 kB\nMemFree:  10 kB\nMemAvailable:  6000 kB\n");
    qw_machine_memory memory = qw_machine_memory_now(root);
    CHECK(memory.total_bytes == 8000 * QW_KIB && memory.available_bytes == 6000 * QW_KIB);

    put(root, "proc/self", "cgroup", "0::/outer/inner\n");
    put(root, "sys/fs/cgroup/outer/inner", "memory.max", "max\n");
    put(root, "sys/fs/cgroup/outer", "memory.max", "4000000\n");
    put(root, "sys/fs/cgroup/outer", "memory.current", "3500000\n");
    put(root, "sys/fs/cgroup/outer", "memory.stat",
        "anon 1\ninactive_file 300000\nactive_file 200000\n");
    memory = qw_machine_memory_now(root);
    CHECK(memory.total_bytes == 4000000 && memory.available_bytes == 1000000);

    qw_error err;
    qw_budget budget = {
        .limit_bytes = 4000000, .fixed_bytes = 1000000, .token_bytes = 1000, .system_root = root};
    CHECK_OK(qw_budget_fit(&budget, 262144, &err));
    CHECK(budget.context == 3000 && budget.memory_bound);
    CHECK_OK(qw_budget_admit(&budget, 2999, 2000, &err));
    CHECK(qw_budget_admit(&budget, 3000, 2999, &err) == QW_OVERFLOW);
    CHECK(strstr(err.message, "3000 tokens > 2999 maximum") &&
          strstr(err.message, "limit is 3.8 MiB"));
    CHECK(qw_budget_admit(&budget, 1500, 499, &err) == QW_OVERFLOW &&
          strstr(err.message, "976.6 KiB is free"));
    budget.fixed_bytes = 3900000;
    CHECK(qw_budget_fit(&budget, 262144, &err) == QW_NO_MEMORY);

    /* Version 1, in a container that sees its own group as the root. */
    put(root, "proc/self", "cgroup", "5:cpu:/x\n4:memory:/docker/abc\n");
    put(root, "sys/fs/cgroup/memory", "memory.limit_in_bytes", "2000000\n");
    CHECK(qw_machine_memory_now(root).total_bytes == 2000000);
    CHECK(nftw(root, remove_entry, 8, FTW_DEPTH) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_lowest_cgroup_limit_applies),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
