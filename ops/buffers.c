/* Output buffers. Large ones are reused, because faulting in new pages costs more than filling them. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bridge.h"

enum { ALIGNMENT = 64, MIN_POOLED_BYTES = 64 << 10, HUGE_PAGE_BYTES = 2 << 20, MAX_IDLE_COUNT = 1024 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char *idle_buffers[MAX_IDLE_COUNT]; /* oldest first */
static size_t idle_count, idle_bytes, live_bytes, peak_live_bytes;

static void lock_pool(void) { pthread_mutex_lock(&mutex); }
static void unlock_pool(void) { pthread_mutex_unlock(&mutex); }

/* A forked child frees the outputs that it inherits, so no other thread may hold the mutex at a fork. */
__attribute__((constructor)) static void register_fork_handlers(void) {
  pthread_atfork(lock_pool, unlock_pool, unlock_pool);
}

/* Returns the address of a buffer's capacity, which is stored in the cache line before its data. */
static size_t *get_capacity_address(void *data) { return (size_t *)((char *)data - ALIGNMENT); }

static char *remove_idle_buffer(size_t index) {
  char *data = idle_buffers[index];
  memmove(idle_buffers + index, idle_buffers + index + 1, (--idle_count - index) * sizeof *idle_buffers);
  idle_bytes -= *get_capacity_address(data);
  return data;
}

static char *allocate_buffer(size_t capacity) {
  void *block;
  if (posix_memalign(&block, ALIGNMENT, capacity + ALIGNMENT)) return NULL;
#ifdef MADV_HUGEPAGE
  if (capacity >= 2 * HUGE_PAGE_BYTES) {
    size_t padding_bytes = -(uintptr_t)block % HUGE_PAGE_BYTES;
    madvise((char *)block + padding_bytes, (capacity - padding_bytes) & -(size_t)HUGE_PAGE_BYTES, MADV_HUGEPAGE);
  }
#endif
  *(size_t *)block = capacity;
  return (char *)block + ALIGNMENT;
}

void *mxrec_acquire_buffer(size_t bytes) {
  if (bytes < MIN_POOLED_BYTES) return allocate_buffer(bytes);
  char *data = NULL;
  lock_pool();
  for (size_t index = idle_count; !data && index--;) {
    size_t capacity = *get_capacity_address(idle_buffers[index]);
    if (capacity >= bytes && capacity / 2 < bytes) data = remove_idle_buffer(index);
  }
  if (!data) data = allocate_buffer(bytes + bytes / 8); /* extra capacity for a slightly larger next batch */
  if (data) live_bytes += *get_capacity_address(data);
  if (live_bytes > peak_live_bytes) peak_live_bytes = live_bytes;
  unlock_pool();
  return data;
}

void mxrec_release_buffer(void *data, size_t bytes, void *unused) {
  (void)bytes, (void)unused;
  size_t capacity = *get_capacity_address(data);
  if (capacity < MIN_POOLED_BYTES) {
    free(get_capacity_address(data));
    return;
  }
  lock_pool();
  live_bytes -= capacity;
  while (idle_count == MAX_IDLE_COUNT || idle_bytes > 2 * peak_live_bytes)
    free(get_capacity_address(remove_idle_buffer(0)));
  idle_buffers[idle_count++] = data;
  idle_bytes += capacity;
  unlock_pool();
}
