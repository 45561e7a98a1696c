/* The state of one execution of an op: its input tensors, its outputs and its status. */
#include <stdlib.h>
#include <time.h>

#include "bridge.h"

int64_t get_time_ns(void) {
  struct timespec current;
  clock_gettime(CLOCK_MONOTONIC, &current);
  return (int64_t)current.tv_sec * 1000000000 + current.tv_nsec;
}

void add_elapsed_time(OpBinding *binding, int64_t start_time) {
  if (binding->timer) __atomic_add_fetch(binding->timer, get_time_ns() - start_time, __ATOMIC_RELAXED);
}

void fail_op(void *context, int code, const char *message) {
  TF_Status *status = tf.NewStatus();
  tf.SetStatus(status, code, message);
  tf.OpKernelContext_Failure(context, status);
  tf.DeleteStatus(status);
}

void mxrec_fail(Call *call, int code, const char *message) { tf.SetStatus(call->status, code, message); }

void mxrec_retain(Call *call) { __atomic_add_fetch(&call->reference_count, 1, __ATOMIC_ACQ_REL); }

void mxrec_release(Call *call) {
  if (!call || __atomic_sub_fetch(&call->reference_count, 1, __ATOMIC_ACQ_REL)) return;
  for (int64_t i = 0; i < call->input_count; i++)
    if (call->input_tensors[i]) tf.DeleteTensor(call->input_tensors[i]);
  for (int i = 0; i < call->output_count; i++)
    if (call->output_tensors[i]) tf.DeleteTensor(call->output_tensors[i]);
  tf.DeleteStatus(call->status);
  free(call);
}

/* Allocates the output at `index`, whose shape and size the kernel has set. Its `data` is NULL on failure. */
int64_t allocate_output(Call *call, int64_t index) {
  Tensor *output = &call->outputs[index];
  int type = call->output_types[index];
  size_t bytes = (size_t)output->size * tf.DataTypeSize(type);
  output->data = mxrec_acquire_buffer(bytes);
  if (output->data)
    call->output_tensors[index] =
        tf.NewTensor(type, output->dims, (int)output->rank, output->data, bytes, mxrec_release_buffer, NULL);
  return 0;
}

/* Creates the call for an op's context. On failure it fails the op and returns NULL. */
Call *create_call(OpBinding *binding, void *context, int ignored_input_count) {
  int input_count = tf.NumInputs(context) - ignored_input_count;
  int output_count = tf.NumOutputs(context);
  int output_capacity = output_count ? output_count : 1; /* a kernel may read output 0 even if the op has none */
  size_t bytes_per_tensor = sizeof(Tensor) + sizeof(TF_Tensor *) + sizeof(int);
  Call *call = calloc(1, sizeof(Call) + (input_count + output_capacity) * bytes_per_tensor);
  if (!call) {
    fail_op(context, TF_RESOURCE_EXHAUSTED, "mx_rec ran out of memory");
    return NULL;
  }
  call->kernel_context = binding->kernel_context;
  call->step_id = tf.StepId(context);
  call->allocate = allocate_output;
  call->input_count = input_count;
  call->inputs = (Tensor *)(call + 1);
  call->outputs = call->inputs + input_count;
  call->input_tensors = (TF_Tensor **)(call->outputs + output_capacity);
  call->output_tensors = call->input_tensors + input_count;
  call->output_types = (int *)(call->output_tensors + output_capacity);
  call->binding = binding;
  call->start_time = get_time_ns();
  call->status = tf.NewStatus();
  call->reference_count = 1;
  call->output_count = output_count;
  for (int i = 0; i < call->output_count; i++) call->output_types[i] = tf.ExpectedOutputDataType(context, i);
  for (int i = 0; i < input_count; i++) {
    tf.GetInput(context, i, &call->input_tensors[i], call->status);
    if (tf.GetCode(call->status)) {
      tf.OpKernelContext_Failure(context, call->status);
      mxrec_release(call);
      return NULL;
    }
    Tensor *input = &call->inputs[i];
    input->data = tf.TensorData(call->input_tensors[i]);
    input->rank = tf.NumDims(call->input_tensors[i]);
    input->size = 1;
    for (int axis = 0; axis < input->rank; axis++) {
      int64_t length = tf.Dim(call->input_tensors[i], axis);
      input->size *= length;
      if (axis < MAX_AXIS_COUNT) input->dims[axis] = length;
    }
  }
  return call;
}

/* Passes the call's outputs, or its error, to TensorFlow. An unallocated output becomes an empty vector. */
void publish_outputs(Call *call, void *context) {
  for (int i = 0; i < tf.NumOutputs(context) && !tf.GetCode(call->status); i++) {
    if (!call->output_tensors[i]) {
      call->outputs[i] = (Tensor){.rank = 1};
      allocate_output(call, i);
    }
    if (call->output_tensors[i])
      tf.SetOutput(context, i, call->output_tensors[i], call->status);
    else
      mxrec_fail(call, TF_RESOURCE_EXHAUSTED, "mx_rec ran out of memory");
  }
  if (tf.GetCode(call->status)) tf.OpKernelContext_Failure(context, call->status);
}
