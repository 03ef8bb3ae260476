/* A naive column-major matmul that holds its caller to cuBLASLt's rules: shapes, types, alignments and the sizes of
 * attributes. It has no algorithm for a bias of odd length, so that the plug-in's own matmul runs too;
 * with HOST_RUNNER_CUBLAS set, it has none at all. */
#include <cstdlib>
#include <vector>

#include "cublasLt.h"
#include "cuda_bf16.h"
#include "cuda_fp16.h"

struct runner_cublas {};

struct runner_operation {
    int32_t transposes[2];
    uint32_t epilogue;
    const void *bias;
};

struct runner_layout {
    cudaDataType_t type;
    size_t rows, columns, leading;

    size_t bytes() const { return ((columns - 1) * leading + rows) * (type == CUDA_R_32F ? 4 : 2); }

    float get(const void *data, size_t row, size_t column) const {
        const size_t at = column * leading + row;
        if (type == CUDA_R_32F)
            return static_cast<const float *>(data)[at];
        if (type == CUDA_R_16F)
            return __half2float(static_cast<const __half *>(data)[at]);
        return __bfloat162float(static_cast<const __nv_bfloat16 *>(data)[at]);
    }

    void put(void *data, size_t row, size_t column, float value) const {
        const size_t at = column * leading + row;
        if (type == CUDA_R_32F)
            static_cast<float *>(data)[at] = value;
        else if (type == CUDA_R_16F)
            static_cast<__half *>(data)[at] = __float2half_rn(value);
        else
            static_cast<__nv_bfloat16 *>(data)[at] = __float2bfloat16_rn(value);
    }

    /* Its columns, or its rows, end to end. */
    std::vector<float> lines(const void *data, bool by_rows) const {
        std::vector<float> all(rows * columns);
        for (size_t column = 0; column < columns; column++)
            for (size_t row = 0; row < rows; row++)
                all[by_rows ? row * columns + column : column * rows + row] = get(data, row, column);
        return all;
    }
};

static cublasStatus_t valid_if(bool condition) {
    return condition ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

template <class T> static cublasStatus_t create(T **place, const T &value) {
    *place = new T(value);
    return CUBLAS_STATUS_SUCCESS;
}

template <class T> static cublasStatus_t destroy(T *made) {
    delete made;
    return CUBLAS_STATUS_SUCCESS;
}

template <class T> static cublasStatus_t assign(T &field, const void *value, size_t bytes) {
    if (bytes == sizeof field)
        field = *static_cast<const T *>(value);
    return valid_if(bytes == sizeof field);
}

const char *cublasLtGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "invalid value";
}

size_t cublasLtGetVersion() {
    return 0;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    return create(handle, {});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    return destroy(handle);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType_t type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
    if (rows == 0 || columns == 0 || static_cast<uint64_t>(leading) < rows)
        return CUBLAS_STATUS_INVALID_VALUE;
    return create(layout, {type, rows, columns, static_cast<size_t>(leading)});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return destroy(layout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation, cublasComputeType_t, cudaDataType_t scale) {
    return scale == CUDA_R_32F ? create(operation, {}) : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
    return destroy(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t bytes) {
    if (name == CUBLASLT_MATMUL_DESC_BIAS_POINTER)
        return assign(operation->bias, value, bytes);
    if (name == CUBLASLT_MATMUL_DESC_EPILOGUE)
        return assign(operation->epilogue, value, bytes);
    return assign(operation->transposes[name], value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *wishes) {
    return create(wishes, {{256, 256, 256, 256}, CUBLASLT_REDUCTION_SCHEME_MASK, 0});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) {
    return destroy(wishes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wishes,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void *value,
                                                    size_t bytes) {
    if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        return assign(wishes->workspace_bytes, value, bytes);
    if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
        return assign(wishes->reductions, value, bytes);
    return assign(wishes->alignments[name], value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wishes, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results, int *count) {
    const bool flip_a = operation->transposes[0], flip_b = operation->transposes[1];
    *count = 0;
    if (getenv("HOST_RUNNER_CUBLAS") || (operation->epilogue == CUBLASLT_EPILOGUE_BIAS && d->rows % 2))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    *count = 1;
    results->algo = *wishes;
    return valid_if(wanted > 0 && (flip_a ? a->columns : a->rows) == d->rows &&
                    (flip_b ? b->rows : b->columns) == d->columns &&
                    (flip_a ? a->rows : a->columns) == (flip_b ? b->columns : b->rows) && c->rows == d->rows &&
                    c->columns == d->columns && a->type == b->type && c->type == d->type &&
                    (d->type == a->type || d->type == CUDA_R_32F));
}

/* The inner loop is left to the compiler's vectoriser; its operands have been checked on their way in. */
__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) static void
add_scaled(float *sums, const float *line, float factor, size_t count) {
    for (size_t i = 0; i < count; i++)
        sums[i] += line[i] * factor;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    const void *const data[] = {a, b, c, d};
    const runner_layout of[] = {*a_layout, *b_layout, *c_layout, *d_layout};
    for (int i = 0; i < 4; i++)
        if (!host_runner::is_device_memory(data[i], of[i].bytes()) ||
            reinterpret_cast<uintptr_t>(data[i]) % algorithm->alignments[i])
            return CUBLAS_STATUS_INVALID_VALUE;
    if (workspace_bytes < algorithm->workspace_bytes || !host_runner::is_device_memory(workspace, workspace_bytes))
        return CUBLAS_STATUS_INVALID_VALUE;
    const float product_factor = *static_cast<const float *>(alpha), c_factor = *static_cast<const float *>(beta);
    host_runner::enqueue(stream, [=, how = *operation] {
        const std::vector<float> left = of[0].lines(a, how.transposes[0]), right = of[1].lines(b, how.transposes[1]);
        const size_t m = of[3].rows, k = left.size() / m;
        for (size_t column = 0; column < of[3].columns; column++) {
            std::vector<float> sums(m);
            for (size_t p = 0; p < k; p++)
                add_scaled(sums.data(), &left[p * m], right[column * k + p], m);
            for (size_t row = 0; row < m; row++) {
                float value = product_factor * sums[row] + (c_factor != 0 ? c_factor * of[2].get(c, row, column) : 0);
                if (how.epilogue == CUBLASLT_EPILOGUE_BIAS)
                    value += of[3].get(how.bias, row, 0);
                of[3].put(d, row, column, value);
            }
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}
