/* Runs the pipeline's prepare kernels on worker threads, so that several tables and batches are prepared at once.
 *
 * A start op outputs a token, which is one int64, in place of its kernel's result. An await op replaces tokens by the
 * results. tf.data's parallel map would not do, because it runs on the inter-op threads that the step needs.
 */
#include <pthread.h>
#include <stdlib.h>

#include "bridge.h"

enum { MIN_BACKGROUND_ID_COUNT = 4096 }; /* fewer ids are prepared in about the time that it takes to wake a thread */
enum { TOKEN_ALIGNMENT = 64 };           /* TensorFlow would copy a less aligned buffer, and free the original */

/* The memory of a token. The tensor covers only `value`, and is recognized by its address. */
typedef struct Token {
  int64_t value;
  Call *call;
  struct Token *next;
} Token;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t call_queued = PTHREAD_COND_INITIALIZER;
static pthread_cond_t call_finished = PTHREAD_COND_INITIALIZER;
static Call *queue_head, **queue_tail = &queue_head; /* the calls that no worker has started */
static Token *tokens_head, **tokens_tail = &tokens_head; /* oldest first, which is the order of awaiting and freeing */
static int64_t worker_count;

static void lock_state(void) { pthread_mutex_lock(&mutex); }
static void unlock_state(void) { pthread_mutex_unlock(&mutex); }

/* A forked child frees the tokens that it inherits, so no other thread may hold the mutex at a fork. */
__attribute__((constructor)) static void register_fork_handlers(void) {
  pthread_atfork(lock_state, unlock_state, unlock_state);
}

static void *run_worker(void *unused) {
  for (;;) {
    lock_state();
    while (!queue_head) pthread_cond_wait(&call_queued, &mutex);
    Call *call = queue_head;
    queue_head = call->next;
    if (!queue_head) queue_tail = &queue_head;
    unlock_state();
    call->start_time = get_time_ns();
    run_call_until_exit(call);
    lock_state();
    call->is_finished = 1;
    unlock_state();
    pthread_cond_broadcast(&call_finished);
    mxrec_release(call);
  }
  return unused;
}

/* Starts workers until there are `count`, and returns whether there is any. */
static int start_workers(int64_t count) {
  pthread_t thread;
  lock_state();
  while (worker_count < count && !pthread_create(&thread, NULL, run_worker, NULL)) worker_count++;
  int has_workers = worker_count > 0;
  unlock_state();
  return has_workers;
}

static void free_token(void *data, size_t bytes, void *unused) {
  (void)bytes, (void)unused;
  Token *token = data;
  Token **link = &tokens_head;
  lock_state();
  while (*link != token) link = &(*link)->next;
  *link = token->next;
  if (!*link) tokens_tail = link;
  unlock_state();
  mxrec_release(token->call);
  free(token);
}

/* (the kernel's inputs) -> a token, or for a small first input the kernel's result */
void start_in_background(void *opaque, void *context) {
  OpBinding *binding = opaque;
  Call *call = create_call(binding, context, 0);
  if (!call) return;
  int is_background = call->inputs[0].size >= MIN_BACKGROUND_ID_COUNT && start_workers(binding->worker_count);
  Token *token = is_background ? aligned_alloc(TOKEN_ALIGNMENT, TOKEN_ALIGNMENT) : NULL;
  if (!token) {
    run_call_until_exit(call);
    publish_outputs(call, context);
    mxrec_release(call);
    return;
  }
  mxrec_retain(call); /* one reference each for the token and the worker */
  lock_state();
  *token = (Token){.call = call};
  *tokens_tail = token;
  tokens_tail = &token->next;
  *queue_tail = call;
  queue_tail = &call->next;
  unlock_state();
  pthread_cond_signal(&call_queued);
  TF_Status *status = tf.NewStatus();
  TF_Tensor *tensor = tf.NewTensor(TF_INT64, (int64_t[]){1}, 1, token, sizeof token->value, free_token, NULL);
  tf.SetOutput(context, 0, tensor, status);
  tf.DeleteTensor(tensor);
  tf.DeleteStatus(status);
}

/* Returns the finished call of a token that the caller holds, or NULL if a restored iterator has only a copy of it. */
static Call *await_call(const void *token_data) {
  lock_state();
  Token *token = tokens_head;
  while (token && token != token_data) token = token->next;
  while (token && !token->call->is_finished) pthread_cond_wait(&call_finished, &mutex);
  unlock_state();
  return token ? token->call : NULL;
}

/* (tokens or results) -> results. A token that has no call gives an empty result. */
void await_results(void *binding, void *context) {
  Call *call = create_call(binding, context, 0);
  if (!call) return;
  for (int64_t i = 0; i < call->input_count; i++) {
    TF_Tensor **result = &call->input_tensors[i];
    if (call->inputs[i].size == 1) {
      Call *finished = await_call(call->inputs[i].data);
      if (!finished) continue;
      if (tf.GetCode(finished->status)) mxrec_fail(call, tf.GetCode(finished->status), tf.Message(finished->status));
      result = &finished->output_tensors[0];
    }
    call->output_tensors[i] = *result;
    *result = NULL;
  }
  publish_outputs(call, context);
  mxrec_release(call);
}
