#include "base/machine.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>
#ifdef __APPLE__
#include <mach/mach.h>
#include <sys/sysctl.h>
#endif

#include "base/file.h"

#define UNKNOWN SIZE_MAX

/* The whole of a small system file, or nothing. The text starts with a newline, so that "\nkey"
 * finds a key on any line. */
static qw_buf read_system_file(const char *dir, const char *name) {
    char *path = qw_format("%s/%s", dir, name);
    qw_buf text = {0};
    qw_buf_putc(&text, '\n');
    qw_error ignored;
    if (qw_file_read(path, QW_MIB, &text, &ignored) != QW_OK) qw_buf_truncate(&text, 1);
    free(path);
    return text;
}

/* The number that follows `key` in a file, or `absent`. */
static size_t read_number(const char *dir, const char *name, const char *key, size_t absent) {
    qw_buf text = read_system_file(dir, name);
    const char *at = strstr(text.data, key);
    size_t value = absent;
    if (at) {
        char *end = NULL;
        at += strlen(key);
        long long number = strtoll(at, &end, 10);
        if (end != at && number >= 0) value = (size_t)number;
    }
    qw_buf_free(&text);
    return value;
}

typedef void cgroup_fn(const char *dir, void *context);

/* Visits our cgroup and each one above it, as any of them may hold the limit. `controller` names
 * a version 1 hierarchy, or is "" for version 2. */
static void visit_cgroups(const char *root, const char *controller, cgroup_fn *visit,
                          void *context) {
    qw_buf groups = read_system_file(root, "proc/self/cgroup");
    char *key = qw_format(":%s:/", controller);
    const char *line = strstr(groups.data, key);
    if (line) {
        const char *path = line + strlen(key) - 1;
        char *dir =
            qw_format("%s/sys/fs/cgroup/%s%.*s", root, controller, (int)strcspn(path, "\n"), path);
        char *top = dir + strlen(dir) - strcspn(path, "\n");
        for (char *cut = dir + strlen(dir); cut; cut = strrchr(top, '/')) {
            *cut = '\0';
            visit(dir, context);
        }
        free(dir);
    }
    free(key);
    qw_buf_free(&groups);
}

static void lower_memory(qw_machine_memory *memory, size_t limit, size_t used, size_t cache) {
    memory->total_bytes = qw_min(memory->total_bytes, limit);
    size_t held = used - qw_min(used, cache);
    memory->available_bytes = qw_min(memory->available_bytes, limit - qw_min(limit, held));
}

static void lower_memory_v2(const char *dir, void *memory) {
    size_t limit = read_number(dir, "memory.max", "\n", UNKNOWN);
    if (limit == UNKNOWN) return;
    lower_memory(memory, limit, read_number(dir, "memory.current", "\n", 0),
                 read_number(dir, "memory.stat", "\nactive_file ", 0) +
                     read_number(dir, "memory.stat", "\ninactive_file ", 0));
}

static void lower_memory_v1(const char *dir, void *memory) {
    size_t limit = read_number(dir, "memory.limit_in_bytes", "\n", UNKNOWN);
    if (limit == UNKNOWN) return;
    lower_memory(memory, limit, read_number(dir, "memory.usage_in_bytes", "\n", 0),
                 read_number(dir, "memory.stat", "\ntotal_active_file ", 0) +
                     read_number(dir, "memory.stat", "\ntotal_inactive_file ", 0));
}

/* For a system without /proc. */
static size_t unused_bytes(size_t physical) {
#ifdef __APPLE__
    vm_statistics64_data_t pages;
    mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
    mach_port_t host = mach_host_self();
    kern_return_t result = host_statistics64(host, HOST_VM_INFO64, (host_info64_t)&pages, &count);
    mach_port_deallocate(mach_task_self(), host);
    if (result != KERN_SUCCESS) return physical;
    /* Programs' own pages are left out: macOS compresses or swaps those of idle ones on demand. */
    size_t pinned = (size_t)pages.wire_count + pages.compressor_page_count;
    return physical - qw_min(physical, pinned * (size_t)sysconf(_SC_PAGESIZE));
#else
    return physical;
#endif
}

qw_machine_memory qw_machine_memory_now(const char *root) {
    size_t physical = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    qw_machine_memory memory = {
        read_number(root, "proc/meminfo", "\nMemTotal:", physical / QW_KIB) * QW_KIB,
        read_number(root, "proc/meminfo", "\nMemAvailable:", unused_bytes(physical) / QW_KIB) *
            QW_KIB,
    };
    visit_cgroups(root, "", lower_memory_v2, &memory);
    visit_cgroups(root, "memory", lower_memory_v1, &memory);
    return memory;
}

#ifdef __APPLE__
size_t qw_machine_cores(void) {
    int cores = 0;
    size_t size = sizeof cores;
    if (sysctlbyname("hw.perflevel0.physicalcpu", &cores, &size, NULL, 0) == 0 && cores > 0)
        return (size_t)cores;
    return (size_t)sysconf(_SC_NPROCESSORS_ONLN);
}
#else
static void lower_cores(size_t *cores, size_t quota, size_t period) {
    if (quota != UNKNOWN && period > 0) *cores = qw_min(*cores, qw_max(quota / period, 1));
}

static void lower_cores_v2(const char *dir, void *cores) {
    lower_cores(cores, read_number(dir, "cpu.max", "\n", UNKNOWN),
                read_number(dir, "cpu.max", " ", 0));
}

static void lower_cores_v1(const char *dir, void *cores) {
    lower_cores(cores, read_number(dir, "cpu.cfs_quota_us", "\n", UNKNOWN),
                read_number(dir, "cpu.cfs_period_us", "\n", 0));
}

size_t qw_machine_cores(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
    cpu_set_t cores_seen; /* Each core by the number of its first thread. */
    CPU_ZERO(&cores_seen);
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        char *dir = qw_format("/sys/devices/system/cpu/cpu%zu/topology", cpu);
        size_t first = read_number(dir, "thread_siblings_list", "\n", cpu);
        CPU_SET(first, &cores_seen);
        free(dir);
    }
    size_t cores = qw_max((size_t)CPU_COUNT(&cores_seen), 1);
    visit_cgroups("", "", lower_cores_v2, &cores);
    visit_cgroups("", "cpu,cpuacct", lower_cores_v1, &cores);
    return cores;
}
#endif
