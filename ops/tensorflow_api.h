/* The part of TensorFlow's C API that the bridge uses, resolved at run time so that one build serves every version. */
#ifndef MXREC_TENSORFLOW_API_H
#define MXREC_TENSORFLOW_API_H

#include <stddef.h>
#include <stdint.h>

enum { TF_CANCELLED = 1, TF_RESOURCE_EXHAUSTED = 8, TF_FAILED_PRECONDITION = 9, TF_INTERNAL = 13 };
enum { TF_INT64 = 9 };

typedef struct TF_Tensor TF_Tensor;
typedef struct TF_Status TF_Status;

#define TENSORFLOW_FUNCTIONS(F)                                                                                    \
  F(TF_Status *, NewStatus, (void))                                                                                \
  F(void, DeleteStatus, (TF_Status *))                                                                             \
  F(void, SetStatus, (TF_Status *, int, const char *))                                                             \
  F(int, GetCode, (const TF_Status *))                                                                             \
  F(const char *, Message, (const TF_Status *))                                                                    \
  F(size_t, DataTypeSize, (int))                                                                                   \
  F(TF_Tensor *, NewTensor, (int, const int64_t *, int, void *, size_t, void (*)(void *, size_t, void *), void *)) \
  F(void, DeleteTensor, (TF_Tensor *))                                                                             \
  F(void *, TensorData, (const TF_Tensor *))                                                                       \
  F(size_t, TensorByteSize, (const TF_Tensor *))                                                                   \
  F(int, NumDims, (const TF_Tensor *))                                                                             \
  F(int64_t, Dim, (const TF_Tensor *, int))                                                                        \
  F(void *, NewOpDefinitionBuilder, (const char *))                                                                \
  F(void, OpDefinitionBuilderAddAttr, (void *, const char *))                                                      \
  F(void, OpDefinitionBuilderAddInput, (void *, const char *))                                                     \
  F(void, OpDefinitionBuilderAddOutput, (void *, const char *))                                                    \
  F(void, OpDefinitionBuilderSetIsStateful, (void *, _Bool))                                                       \
  F(void, OpDefinitionBuilderSetShapeInferenceFunction, (void *, void (*)(void *, TF_Status *)))                   \
  F(void, ShapeInferenceContextSetUnknownShape, (void *, TF_Status *))                                             \
  F(void, RegisterOpDefinition, (void *, TF_Status *))                                                             \
  F(void *, NewKernelBuilder, (const char *, const char *, void *(*)(void *), void (*)(void *, void *), void *))   \
  F(void, RegisterKernelBuilder, (const char *, void *, TF_Status *))                                              \
  F(void, OpKernelConstruction_GetAttrInt32, (void *, const char *, int32_t *, TF_Status *))                       \
  F(void, OpKernelConstruction_Failure, (void *, TF_Status *))                                                     \
  F(int, NumInputs, (void *))                                                                                      \
  F(int, NumOutputs, (void *))                                                                                     \
  F(int64_t, StepId, (void *))                                                                                     \
  F(int, ExpectedOutputDataType, (void *, int))                                                                    \
  F(void, GetInput, (void *, int, TF_Tensor **, TF_Status *))                                                      \
  F(void, SetOutput, (void *, int, const TF_Tensor *, TF_Status *))                                                \
  F(void, OpKernelContext_Failure, (void *, TF_Status *))

/* Absent from TensorFlow 1.15. */
#define TENSORFLOW_ASYNC_FUNCTIONS(F)                                                                     \
  F(void *, NewAsyncKernelBuilder,                                                                        \
    (const char *, const char *, void *(*)(void *), void (*)(void *, void *, void *), void *))            \
  F(void, RunAsyncOpKernelDoneCallback, (void *))

#define DECLARE_FUNCTION(result, name, parameters) result(*name) parameters;
typedef struct {
  TENSORFLOW_FUNCTIONS(DECLARE_FUNCTION)
  TENSORFLOW_ASYNC_FUNCTIONS(DECLARE_FUNCTION)
} TensorFlow;

extern TensorFlow tf;

#endif
