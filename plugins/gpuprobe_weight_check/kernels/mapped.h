/* Reading a file through a mapping, which saves a copy when its pages are cached.

   A mapped file that shrinks, or whose disk fails, raises SIGBUS. The guard turns that into
   "not done", and the caller's ordinary read then finds and names the cause. */

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#define RESIDENCY_SAMPLES 8

/* initial-exec: the other models may allocate on first use, which a handler must not. */
static __thread sigjmp_buf *volatile escape __attribute__((tls_model("initial-exec")));
static struct sigaction earlier_action;

static void on_bus_error(int number) {
    if (escape) siglongjmp(*escape, 1);
    sigaction(number, &earlier_action, NULL);
    raise(number);
}

/* Call with the GIL held. Others, such as faulthandler, may have replaced the handler since. */
static int install_guard(void) {
    struct sigaction current, action = {.sa_handler = on_bus_error, .sa_flags = SA_NODEFER};
    if (sigaction(SIGBUS, NULL, &current)) return 0;
    if (current.sa_handler == on_bus_error) return 1;
    return sigaction(SIGBUS, &action, &earlier_action) == 0;
}

static int is_cached(uint8_t *mapping, size_t size, size_t page) {
    for (size_t sample = 0; sample <= RESIDENCY_SAMPLES; sample++) {
        unsigned char state = 0;
        size_t at = (size - 1) / page * sample / RESIDENCY_SAMPLES * page;
        if (mincore(mapping + at, 1, (void *)&state) || !(state & 1)) return 0;
    }
    return 1;
}

static int run_guarded(void (*work)(const uint8_t *, void *), const uint8_t *data, void *job) {
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) {
        escape = NULL;
        return 0;
    }
    escape = &here;
    work(data, job);
    escape = NULL;
    return 1;
}

/* Run `work` on part of a file, and return whether it finished. */
static int with_mapping(int descriptor, uint64_t offset, size_t size, int cached_only,
                        void (*work)(const uint8_t *, void *), void *job) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), lead = offset % page;
    uint8_t *mapping = mmap(NULL, lead + size, PROT_READ, MAP_SHARED, descriptor, offset - lead);
    if (mapping == MAP_FAILED) return 0;
    int done = (!cached_only || is_cached(mapping, lead + size, page)) &&
               run_guarded(work, mapping + lead, job);
    munmap(mapping, lead + size);
    /* Past the end of a file, the rest of its last page reads as zeros with no signal. */
    uint8_t last;
    return done && pread(descriptor, &last, 1, offset + size - 1) == 1;
}
