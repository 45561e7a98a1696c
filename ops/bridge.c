/* Registers the ops and implements their execution modes. The Python counterpart is mx_rec/tf/ops/bridge.py. */
#include <dlfcn.h>
#include <pthread.h>

#include "bridge.h"

TensorFlow tf;

enum { MAX_UNCOLLECTED_COUNT = 64 }; /* without asynchronous kernels, also the limit on concurrent runs of one op */
enum { LONG_LIVED_THREAD_CALL_COUNT = 100 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t state_changed = PTHREAD_COND_INITIALIZER;

/* ---- Python owns the bindings, kernels and handlers, so their use must end before the interpreter exits ---- */

static OpBinding *(*resolve_binding)(int32_t process_token, int32_t binding_id, char *message);
static void (*call_python)(Call *call, int64_t binding_id, int64_t status);
static void (*keep_thread_state)(void);
static int python_caller_count, is_python_detached;
static int64_t python_callback_count;
static const char EXITING_MESSAGE[] = "mx_rec cannot run while the interpreter exits";

static int enter_python(void) {
  pthread_mutex_lock(&mutex);
  int has_entered = !is_python_detached;
  python_caller_count += has_entered;
  pthread_mutex_unlock(&mutex);
  return has_entered;
}

static void leave_python(void) {
  pthread_mutex_lock(&mutex);
  if (!--python_caller_count && is_python_detached) pthread_cond_broadcast(&state_changed);
  pthread_mutex_unlock(&mutex);
}

EXPORT void mxrec_detach_python(void) {
  pthread_mutex_lock(&mutex);
  is_python_detached = 1;
  while (python_caller_count) pthread_cond_wait(&state_changed, &mutex);
  pthread_mutex_unlock(&mutex);
}

/* Returns how many runs of ops have called Python. */
EXPORT int64_t mxrec_get_callback_count(void) { return __atomic_load_n(&python_callback_count, __ATOMIC_RELAXED); }

/* Reports a kernel's nonzero `status` to Python, or for status 0 runs the handler. Returns 0 if Python is exiting. */
static int invoke_python(Call *call, int64_t status) {
  if (!enter_python()) {
    mxrec_fail(call, TF_CANCELLED, EXITING_MESSAGE);
    return 0;
  }
  static __thread int64_t call_count;
  if (++call_count == LONG_LIVED_THREAD_CALL_COUNT) keep_thread_state();
  __atomic_add_fetch(&python_callback_count, 1, __ATOMIC_RELAXED);
  call_python(call, call->binding->id, status);
  leave_python();
  return 1;
}

static void *create_kernel(void *construction) {
  TF_Status *status = tf.NewStatus();
  int32_t process_token = 0;
  int32_t binding_id = 0;
  char message[MESSAGE_BYTES] = "";
  OpBinding *binding = NULL;
  tf.OpKernelConstruction_GetAttrInt32(construction, "process_token", &process_token, status);
  tf.OpKernelConstruction_GetAttrInt32(construction, "binding_id", &binding_id, status);
  if (enter_python()) {
    binding = resolve_binding(process_token, binding_id, message);
    leave_python();
  }
  if (!binding) {
    tf.SetStatus(status, TF_FAILED_PRECONDITION, *message ? message : EXITING_MESSAGE);
    tf.OpKernelConstruction_Failure(construction, status);
  }
  tf.DeleteStatus(status);
  return binding;
}

/* ---- Synchronous ops ---- */

/* Runs the call's kernel, unless a plan queue has its result. */
static void run_call(Call *call) {
  OpBinding *binding = call->binding;
  int needs_kernel = binding->kernel && !(binding->plan_queue && dequeue_plan(binding->plan_queue, call, 0));
  int64_t status = needs_kernel ? binding->kernel(call) : 0;
  if (needs_kernel && binding->plan_queue) __atomic_add_fetch(&binding->miss_count, 1, __ATOMIC_RELAXED);
  add_elapsed_time(binding, call->start_time);
  if (status) invoke_python(call, status);
}

void run_call_until_exit(Call *call) {
  if (enter_python()) {
    run_call(call);
    leave_python();
  } else {
    mxrec_fail(call, TF_CANCELLED, EXITING_MESSAGE);
  }
}

static void run_kernel(void *opaque, void *context) {
  OpBinding *binding = opaque;
  Call *call = create_call(binding, context, (int)binding->ignored_input_count);
  if (!call) return;
  run_call(call);
  if (binding->notified_queue) record_fetch(binding->notified_queue);
  publish_outputs(call, context);
  mxrec_release(call);
}

static void run_handler(void *binding, void *context) {
  Call *call = create_call(binding, context, 0);
  if (!call) return;
  invoke_python(call, 0);
  add_elapsed_time(binding, call->start_time);
  publish_outputs(call, context);
  mxrec_release(call);
}

/* ---- Deferred ops, which wait for other ranks and must not block a TensorFlow thread ---- */

/* Releases the TensorFlow mutex lock that is the last input of a started call. */
static void release_lock(Call *call) {
  TF_Tensor **lock = &call->input_tensors[call->input_count - 1];
  if (*lock) tf.DeleteTensor(*lock);
  *lock = NULL;
}

EXPORT void mxrec_finish(Call *call) {
  add_elapsed_time(call->binding, call->start_time);
  if (call->done_callback) {
    publish_outputs(call, call->context);
    void *done_callback = call->done_callback;
    mxrec_release(call);
    tf.RunAsyncOpKernelDoneCallback(done_callback);
    return;
  }
  pthread_mutex_lock(&mutex);
  call->is_finished = 1;
  release_lock(call);
  pthread_cond_broadcast(&state_changed);
  pthread_mutex_unlock(&mutex);
}

/* Starts the work that ends with mxrec_finish: by the kernel, or by the handler if there is none or it declines. */
static void start_call(Call *call) {
  if (call->binding->kernel && enter_python()) {
    int64_t status = call->binding->kernel(call); /* if it is 0, another thread may already have freed the call */
    leave_python();
    if (!status) return;
  }
  if (!invoke_python(call, 0)) mxrec_finish(call);
}

static void run_deferred(void *binding, void *context, void *done_callback) {
  Call *call = create_call(binding, context, 0);
  if (!call) {
    tf.RunAsyncOpKernelDoneCallback(done_callback);
    return;
  }
  call->context = context;
  call->done_callback = done_callback;
  start_call(call);
}

/* Frees the finished calls that failed steps did not collect, except among the newest `keep_count`. */
static void free_uncollected_calls(OpBinding *binding, int keep_count) {
  for (Call **link = &binding->pending_calls; *link;) {
    Call *call = *link;
    if (keep_count-- <= 0 && call->is_finished) {
      *link = call->next;
      mxrec_release(call);
    } else {
      link = &call->next;
    }
  }
}

/* Without asynchronous kernels, a deferred op is a start op, a built-in op that waits, and a collect op. */
static void start_deferred(void *opaque, void *context) {
  static int64_t last_call_id;
  OpBinding *binding = opaque;
  Call *call = create_call(binding, context, 0);
  if (!call) return;
  pthread_mutex_lock(&mutex);
  int64_t call_id = ++last_call_id;
  call->call_id = call_id;
  free_uncollected_calls(binding, MAX_UNCOLLECTED_COUNT);
  call->next = binding->pending_calls;
  binding->pending_calls = call;
  pthread_mutex_unlock(&mutex);
  /* The outputs are empty tensors of the result types. The first has shape [0, call_id], which identifies the call. */
  Call *token_call = create_call(binding, context, tf.NumInputs(context));
  if (token_call) {
    token_call->outputs[0] = (Tensor){.rank = 2, .dims = {0, call_id}};
    allocate_output(token_call, 0);
    publish_outputs(token_call, context);
    mxrec_release(token_call);
  }
  start_call(call);
}

/* Destructor of a start kernel. A closing session frees its mutexes next, so no call may keep one locked. */
static void release_pending_locks(void *opaque) {
  OpBinding *binding = opaque;
  if (!binding) return;
  pthread_mutex_lock(&mutex);
  for (Call *call = binding->pending_calls; call; call = call->next) release_lock(call);
  pthread_mutex_unlock(&mutex);
}

static void collect_deferred(void *opaque, void *context) {
  OpBinding *binding = opaque;
  Call *token_call = create_call(binding, context, 0);
  Call *call, **link;
  if (!token_call) return;
  pthread_mutex_lock(&mutex);
  do {
    link = &binding->pending_calls;
    while (*link && (*link)->call_id != token_call->inputs[0].dims[1]) link = &(*link)->next;
    call = *link;
  } while (call && !call->is_finished && !pthread_cond_wait(&state_changed, &mutex));
  if (call) *link = call->next;
  pthread_mutex_unlock(&mutex);
  if (call)
    publish_outputs(call, context);
  else
    fail_op(context, TF_INTERNAL, "mx_rec did not find the result of a deferred op");
  mxrec_release(call);
  mxrec_release(token_call);
}

/* ---- Initialization ---- */

/* Defines a variant of `function` that fails once the interpreter exits, since pipeline threads keep running then. */
#define UNTIL_EXIT(function)                                        \
  static void function##_until_exit(void *binding, void *context) { \
    if (enter_python()) {                                           \
      function(binding, context);                                   \
      leave_python();                                               \
    } else {                                                        \
      fail_op(context, TF_CANCELLED, EXITING_MESSAGE);              \
    }                                                               \
  }
UNTIL_EXIT(run_kernel)
UNTIL_EXIT(run_handler)
UNTIL_EXIT(throttle_prefetch)
UNTIL_EXIT(start_in_background)

/* Resolves TensorFlow's C API and stores the Python callbacks. Returns the name of a missing function, or NULL. */
EXPORT const char *mxrec_connect(void *library, void *resolve_callback, void *call_callback, void *thread_callback) {
#define RESOLVE_REQUIRED(result, name, parameters) \
  if (!(*(void **)&tf.name = dlsym(library, "TF_" #name))) return "TF_" #name;
#define RESOLVE_OPTIONAL(result, name, parameters) *(void **)&tf.name = dlsym(library, "TF_" #name);
  TENSORFLOW_FUNCTIONS(RESOLVE_REQUIRED)
  TENSORFLOW_ASYNC_FUNCTIONS(RESOLVE_OPTIONAL)
  *(void **)&resolve_binding = resolve_callback;
  *(void **)&call_python = call_callback;
  *(void **)&keep_thread_state = thread_callback;
  return NULL;
}

/* Registers an op with arbitrary inputs and outputs. `mode` is an OpMode of bridge.py. Returns an error or NULL. */
EXPORT const char *mxrec_register(const char *name, int mode, int is_stateful) {
  static void (*const modes[])(void *, void *) = {
      run_kernel_until_exit,
      run_handler_until_exit,
      NULL, /* run_deferred, which has another signature */
      start_deferred,
      collect_deferred,
      put_plan,
      take_plan,
      throttle_prefetch_until_exit,
      record_batch_request,
      start_in_background_until_exit,
      await_results,
  };
  static const char *const attributes[] = {
      "Tin: list(type) >= 0", "Tout: list(type) >= 0", "process_token: int", "binding_id: int"};
  static TF_Status *status;
  if (!status) status = tf.NewStatus();
  void *op = tf.NewOpDefinitionBuilder(name);
  for (size_t i = 0; i < sizeof attributes / sizeof *attributes; i++) tf.OpDefinitionBuilderAddAttr(op, attributes[i]);
  tf.OpDefinitionBuilderAddInput(op, "inputs: Tin");
  tf.OpDefinitionBuilderAddOutput(op, "outputs: Tout");
  tf.OpDefinitionBuilderSetIsStateful(op, is_stateful);
  tf.OpDefinitionBuilderSetShapeInferenceFunction(op, tf.ShapeInferenceContextSetUnknownShape);
  tf.RegisterOpDefinition(op, status);
  if (!tf.GetCode(status)) {
    void *destroy = modes[mode] == start_deferred ? release_pending_locks : NULL;
    void *kernel = modes[mode] ? tf.NewKernelBuilder(name, "CPU", create_kernel, modes[mode], destroy)
                               : tf.NewAsyncKernelBuilder(name, "CPU", create_kernel, run_deferred, NULL);
    tf.RegisterKernelBuilder(name, kernel, status);
  }
  return tf.GetCode(status) ? tf.Message(status) : NULL;
}
