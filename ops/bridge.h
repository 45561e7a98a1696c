/* The bridge from TensorFlow ops to kernels that are plain C function pointers. */
#ifndef MXREC_BRIDGE_H
#define MXREC_BRIDGE_H

#include "tensorflow_api.h"

#define EXPORT __attribute__((visibility("default")))

enum { MAX_AXIS_COUNT = 8, MESSAGE_BYTES = 2048 };

/* Tensor, and Call up to `scratch`, mirror the structs of mx_rec/native/call_frame.py. */
typedef struct {
  void *data;
  int64_t size, rank, dims[MAX_AXIS_COUNT];
} Tensor;

typedef struct Call Call;

/* What an op runs; a graph stores only its id. Mirrors _BindingStruct in mx_rec/tf/ops/bridge.py. */
typedef struct OpBinding {
  int64_t (*kernel)(Call *);
  int64_t kernel_context, id;
  int64_t ignored_input_count;      /* trailing inputs that only order the graph or route its gradients */
  Call *pending_calls;              /* newest first: uncollected deferred calls, or the entries of a plan queue */
  struct OpBinding *notified_queue; /* fetch op: the plan queue to notify of each fetch */
  int64_t delivered_count;          /* plan queue: batches that have reached the step */
  int64_t fetched_count;            /* plan queue: batches whose rows have been fetched */
  int64_t extra_capacity;           /* plan queue: plans that it keeps besides the newest */
  int64_t request_time;             /* plan queue: when the step requested the next batch */
  struct OpBinding *plan_queue;     /* prepare op: the queue that may already have its result */
  int64_t miss_count;               /* prepare op: runs in which the queue did not have it */
  int64_t has_throttle;             /* plan queue: whether a throttle waits for its two counts */
  int64_t worker_count;             /* background op: the number of threads that may run its kernel */
  int64_t *timer;                   /* total nanoseconds of the op's stage, or NULL */
} OpBinding;

/* One execution of an op. */
struct Call {
  int64_t kernel_context, step_id;
  int64_t (*allocate)(Call *, int64_t);
  int64_t input_count;
  Tensor *inputs, *outputs;
  int64_t actual, expected, scratch[2];

  OpBinding *binding;
  TF_Status *status;
  TF_Tensor **input_tensors, **output_tensors;
  int output_count, *output_types, reference_count;
  void *context, *done_callback; /* set while an asynchronous op is running */
  int64_t call_id, is_finished, start_time;
  Call *next;
};

/* background.c */
void start_in_background(void *binding, void *context);
void await_results(void *binding, void *context);

/* bridge.c */
void run_call_until_exit(Call *call);

/* buffers.c */
EXPORT void *mxrec_acquire_buffer(size_t bytes);
EXPORT void mxrec_release_buffer(void *data, size_t bytes, void *unused);

/* pipeline.c */
void put_plan(void *binding, void *context);
void take_plan(void *binding, void *context);
void throttle_prefetch(void *binding, void *context);
void record_batch_request(void *binding, void *context);
int dequeue_plan(OpBinding *queue, Call *call, int index);
void record_fetch(OpBinding *queue);

/* calls.c */
int64_t get_time_ns(void);
void add_elapsed_time(OpBinding *binding, int64_t start_time);
Call *create_call(OpBinding *binding, void *context, int ignored_input_count);
int64_t allocate_output(Call *call, int64_t index);
void publish_outputs(Call *call, void *context);
void fail_op(void *context, int code, const char *message);
EXPORT void mxrec_fail(Call *call, int code, const char *message);
EXPORT void mxrec_retain(Call *call);
EXPORT void mxrec_release(Call *call);

#endif
