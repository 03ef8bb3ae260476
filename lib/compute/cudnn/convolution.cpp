/* Deprecated in favour of the graph API, whose frontend takes minutes to compile. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#include <cudnn.h>

#include <cstdio>
#include <list>

#include "compute/cudnn/convolution_library.h"

struct convolution_plan {
    convolution_request request;
    cudnnTensorDescriptor_t x, out;
    cudnnFilterDescriptor_t filters;
    cudnnConvolutionDescriptor_t how;
    int algorithm;
};

struct convolution_handle {
    cudnnHandle_t cudnn = nullptr;
    std::list<convolution_plan> plans;
};

namespace {

bool succeeded(cudnnStatus_t status, const char *call, fused_cause &why) {
    if (status != CUDNN_STATUS_SUCCESS)
        snprintf(why, sizeof why, "%s gave %s", call, cudnnGetErrorString(status));
    return status == CUDNN_STATUS_SUCCESS;
}
#define CUDNN(function, ...) succeeded(function(__VA_ARGS__), #function, why)

void close_library(convolution_handle *self) {
    for (const convolution_plan &plan : self->plans) {
        cudnnDestroyTensorDescriptor(plan.x);
        cudnnDestroyTensorDescriptor(plan.out);
        cudnnDestroyFilterDescriptor(plan.filters);
        cudnnDestroyConvolutionDescriptor(plan.how);
    }
    if (self->cudnn)
        cudnnDestroy(self->cudnn);
    delete self;
}

convolution_handle *open_library(void *stream, fused_cause &why) {
    auto *self = new convolution_handle();
    if (CUDNN(cudnnCreate, &self->cudnn) && CUDNN(cudnnSetStream, self->cudnn, static_cast<cudaStream_t>(stream)))
        return self;
    close_library(self);
    return nullptr;
}

/* fp32 stays fp32: FMA rules out TF32. */
cudnnMathType_t usual_math(const convolution_request &r) {
    return r.type == CONVOLUTION_FP32 ? CUDNN_FMA_MATH : CUDNN_TENSOR_OP_MATH;
}

/* Sizes are given in the order N, C, H, W whatever the layout. */
bool describe(convolution_plan &p, fused_cause &why) {
    const convolution_request &r = p.request;
    const cudnnDataType_t type = r.type == CONVOLUTION_FP32   ? CUDNN_DATA_FLOAT
                                 : r.type == CONVOLUTION_BF16 ? CUDNN_DATA_BFLOAT16
                                                              : CUDNN_DATA_HALF;
    const int images = int(r.images), side = int(r.side), inputs = int(r.inputs), outputs = int(r.outputs);
    const int kernel = int(r.kernel), stride = int(r.stride), out_side = (side - 1) / stride + 1;
    return CUDNN(cudnnCreateTensorDescriptor, &p.x) && CUDNN(cudnnCreateTensorDescriptor, &p.out) &&
           CUDNN(cudnnCreateFilterDescriptor, &p.filters) && CUDNN(cudnnCreateConvolutionDescriptor, &p.how) &&
           CUDNN(cudnnSetTensor4dDescriptor, p.x, CUDNN_TENSOR_NHWC, type, images, inputs, side, side) &&
           CUDNN(cudnnSetTensor4dDescriptor, p.out, CUDNN_TENSOR_NHWC, type, images, outputs, out_side, out_side) &&
           CUDNN(cudnnSetFilter4dDescriptor, p.filters, type, CUDNN_TENSOR_NHWC, outputs, inputs, kernel, kernel) &&
           CUDNN(cudnnSetConvolution2dDescriptor, p.how, kernel / 2, kernel / 2, stride, stride, 1, 1,
                 CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT) &&
           CUDNN(cudnnSetConvolutionMathType, p.how, usual_math(r));
}

/* The first in the heuristics' order that is allowed and fits. `measure` gives an algorithm's real workspace. */
template <class Offer, class List, class Measure>
bool choose(convolution_plan &p, const List &list, const Measure &measure, fused_cause &why) {
    constexpr int MOST_OFFERS = 16;
    Offer offers[MOST_OFFERS];
    int count = 0;
    if (!succeeded(list(MOST_OFFERS, &count, offers), "listing its algorithms", why))
        return false;
    const convolution_request &r = p.request;
    for (const Offer *each = offers; each < offers + count; each++) {
        size_t bytes;
        if (each->status != CUDNN_STATUS_SUCCESS || (r.deterministic && each->determinism != CUDNN_DETERMINISTIC))
            continue;
        p.algorithm = each->algo;
        if (CUDNN(cudnnSetConvolutionMathType, p.how, r.type == CONVOLUTION_FP32 ? usual_math(r) : each->mathType) &&
            measure(each->algo, &bytes) == CUDNN_STATUS_SUCCESS && bytes <= static_cast<size_t>(r.room_bytes))
            return true;
    }
    snprintf(why, sizeof why, "it has no %salgorithm that fits a workspace of %d MiB",
             r.deterministic ? "deterministic " : "", int(r.room_bytes >> 20));
    return false;
}

/* cuDNN's calls for one direction take the same descriptors. */
#define CHOOSE(Offer, list, measure, ...)                                         \
    choose<Offer>(                                                                \
        p, [&](auto... rest) { return list(self->cudnn, __VA_ARGS__, rest...); }, \
        [&](auto... rest) { return measure(self->cudnn, __VA_ARGS__, rest...); }, why)

bool choose_algorithm(convolution_handle *self, convolution_plan &p, fused_cause &why) {
    if (p.request.direction == CONVOLUTION_FORWARD)
        return CHOOSE(cudnnConvolutionFwdAlgoPerf_t, cudnnGetConvolutionForwardAlgorithm_v7,
                      cudnnGetConvolutionForwardWorkspaceSize, p.x, p.filters, p.how, p.out);
    if (p.request.direction == CONVOLUTION_INPUT_GRAD)
        return CHOOSE(cudnnConvolutionBwdDataAlgoPerf_t, cudnnGetConvolutionBackwardDataAlgorithm_v7,
                      cudnnGetConvolutionBackwardDataWorkspaceSize, p.filters, p.out, p.how, p.x);
    return CHOOSE(cudnnConvolutionBwdFilterAlgoPerf_t, cudnnGetConvolutionBackwardFilterAlgorithm_v7,
                  cudnnGetConvolutionBackwardFilterWorkspaceSize, p.x, p.out, p.how, p.filters);
}

convolution_plan *make_plan(convolution_handle *self, const convolution_request &request, fused_cause &why) {
    convolution_plan &p = self->plans.emplace_back();
    p.request = request;
    return describe(p, why) && choose_algorithm(self, p, why) ? &p : nullptr;
}

bool run_plan(convolution_handle *self, const convolution_plan *p, const convolution_buffers &at, fused_cause &why) {
    const float one = 1, kept = at.accumulate ? 1 : 0;
    const size_t room = static_cast<size_t>(p->request.room_bytes);
    if (p->request.direction == CONVOLUTION_FORWARD)
        return CUDNN(cudnnConvolutionForward, self->cudnn, &one, p->x, at.x, p->filters, at.filters, p->how,
                     cudnnConvolutionFwdAlgo_t(p->algorithm), at.workspace, room, &kept, p->out, at.out);
    if (p->request.direction == CONVOLUTION_INPUT_GRAD)
        return CUDNN(cudnnConvolutionBackwardData, self->cudnn, &one, p->filters, at.filters, p->out, at.out, p->how,
                     cudnnConvolutionBwdDataAlgo_t(p->algorithm), at.workspace, room, &kept, p->x, at.x);
    return CUDNN(cudnnConvolutionBackwardFilter, self->cudnn, &one, p->x, at.x, p->out, at.out, p->how,
                 cudnnConvolutionBwdFilterAlgo_t(p->algorithm), at.workspace, room, &kept, p->filters, at.filters);
}

} // namespace

const convolution_library cudnn_convolutions = {open_library, close_library, make_plan, run_plan};
