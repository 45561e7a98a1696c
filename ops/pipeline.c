/* The plan queue, a small cache that passes plans from the input pipeline to the step, and the prefetch throttle. */
#include <pthread.h>
#include <string.h>
#include <time.h>

#include "bridge.h"

enum { WAKE_DELAY_NS = 500000, MAX_WAIT_NS = 50000000, SECOND_NS = 1000000000 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t counter_changed = PTHREAD_COND_INITIALIZER;

static int64_t read_int64_input(const Call *call, int64_t index) { return *(int64_t *)call->inputs[index].data; }

static void publish_counter(const OpBinding *queue, int64_t *counter, int64_t value) {
  if (!queue->has_throttle) return;
  pthread_mutex_lock(&mutex);
  __atomic_store_n(counter, value, __ATOMIC_RELAXED);
  pthread_mutex_unlock(&mutex);
  pthread_cond_broadcast(&counter_changed);
}

void record_fetch(OpBinding *queue) {
  publish_counter(queue, &queue->fetched_count, __atomic_load_n(&queue->delivered_count, __ATOMIC_RELAXED));
}

/* (batch index) -> nothing. Waits until the step has fetched that batch's rows, or has skipped the fetch. */
void throttle_prefetch(void *opaque, void *context) {
  OpBinding *binding = opaque;
  Call *call = create_call(binding, context, 0);
  if (!call) return;
  int64_t batch_index = read_int64_input(call, 0);
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += (deadline.tv_nsec + MAX_WAIT_NS) / SECOND_NS;
  deadline.tv_nsec = (deadline.tv_nsec + MAX_WAIT_NS) % SECOND_NS;
  int has_waited = 0;
  pthread_mutex_lock(&mutex);
  while (binding->fetched_count <= batch_index && binding->delivered_count <= batch_index + 1 &&
         !pthread_cond_timedwait(&counter_changed, &mutex, &deadline))
    has_waited = 1;
  pthread_mutex_unlock(&mutex);
  /* A woken thread may preempt the thread that woke it, which has not yet started the model's ops. */
  if (has_waited) nanosleep(&(struct timespec){.tv_nsec = WAKE_DELAY_NS}, NULL);
  mxrec_release(call);
}

/* nothing -> nothing. Records the time at which the step starts to wait for a batch. */
void record_batch_request(void *binding, void *context) {
  (void)context;
  __atomic_store_n(&((OpBinding *)binding)->request_time, get_time_ns(), __ATOMIC_RELAXED);
}

/* (sources..., plan, batch index) -> nothing. Adds the plan to the queue, and drops the oldest if that is full. */
void put_plan(void *opaque, void *context) {
  OpBinding *binding = opaque;
  Call *call = create_call(binding, context, 0);
  if (!call) return;
  int64_t request_time = __atomic_exchange_n(&binding->request_time, 0, __ATOMIC_RELAXED);
  if (request_time) add_elapsed_time(binding, request_time);
  publish_counter(binding, &binding->delivered_count, read_int64_input(call, call->input_count - 1) + 1);
  pthread_mutex_lock(&mutex);
  call->next = binding->pending_calls;
  binding->pending_calls = call;
  for (int64_t remaining = binding->extra_capacity; remaining && call->next; remaining--) call = call->next;
  Call *dropped = call->next; /* at most one, since the list never had more */
  call->next = NULL;
  pthread_mutex_unlock(&mutex);
  mxrec_release(dropped);
}

static int is_input_equal(const Call *a, const Call *b, int64_t index) {
  const Tensor *x = &a->inputs[index];
  const Tensor *y = &b->inputs[index];
  size_t bytes = tf.TensorByteSize(a->input_tensors[index]);
  return x->rank == y->rank && x->rank <= MAX_AXIS_COUNT && !memcmp(x->dims, y->dims, sizeof x->dims) &&
         bytes == tf.TensorByteSize(b->input_tensors[index]) &&
         (x->data == y->data || !bytes || !memcmp(x->data, y->data, bytes));
}

static int has_equal_sources(const Call *entry, const Call *call) {
  /* The plan of a restored iterator's batch may be empty. */
  int is_same = entry->input_count == call->input_count + 2 && entry->inputs[call->input_count].size;
  for (int64_t i = 0; is_same && i < call->input_count; i++) is_same = is_input_equal(call, entry, i);
  return is_same;
}

/* Moves a queued plan whose sources equal the call's inputs into output `index`. Returns whether there was one. */
int dequeue_plan(OpBinding *queue, Call *call, int index) {
  Call **link = &queue->pending_calls;
  pthread_mutex_lock(&mutex);
  while (*link && !has_equal_sources(*link, call)) link = &(*link)->next;
  Call *entry = *link;
  if (entry) *link = entry->next;
  pthread_mutex_unlock(&mutex);
  if (!entry) return 0;
  call->output_tensors[index] = entry->input_tensors[call->input_count];
  entry->input_tensors[call->input_count] = NULL;
  mxrec_release(entry);
  return 1;
}

/* (sources...) -> (is_hit, plan) */
void take_plan(void *binding, void *context) {
  Call *call = create_call(binding, context, 0);
  if (!call) return;
  int is_hit = dequeue_plan(binding, call, 1);
  call->outputs[0].size = 1;
  allocate_output(call, 0);
  if (call->outputs[0].data) *(_Bool *)call->outputs[0].data = is_hit;
  publish_outputs(call, context);
  mxrec_release(call);
}
