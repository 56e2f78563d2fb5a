/* machine.h: the cores and memory that this process may use, container limits included. */
#pragma once
#include "base/common.h"

/* Physical cores: a second thread on a core slows kernels that are bound by its vector units. */
size_t qw_machine_cores(void);

typedef struct {
    size_t total_bytes;     /* The least of physical memory and the cgroup limits. */
    size_t available_bytes; /* What could be taken now, counting page cache as free. */
} qw_machine_memory;

/* `root` is put before /proc and /sys; it is "" outside tests. */
qw_machine_memory qw_machine_memory_now(const char *root);
