/* cuBLASLt counts in columns, and a row-major matrix is its own transpose there: so it is asked for out^T = b^T a^T.
 * Sums are in floats throughout. The algorithm is the first that the heuristic names, never one chosen by timing. */
#include <cublasLt.h>

#include <array>
#include <map>

#include "compute/cuda/decode.h"
#include "compute/cuda/state.h"

namespace cuda_plugin {

static void check_cublas(cublasStatus_t status, const char *call) {
    if (status != CUBLAS_STATUS_SUCCESS)
        die("cuBLASLt: %s (%s)", cublasLtGetStatusString(status), call);
}
#define CUBLAS(call) check_cublas(call, #call)

struct matmul_plan {
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t first, second, result;
    cublasLtMatmulHeuristicResult_t choice;
    bool found;
};

struct matmul_plans {
    cublasLtHandle_t handle;
    std::map<std::array<int64_t, 15>, matmul_plan> known;
};

matmul_plans *matmul_plans_new() {
    auto *plans = new matmul_plans();
    CUBLAS(cublasLtCreate(&plans->handle));
    return plans;
}

static void forget_plans(matmul_plans *plans) {
    for (const auto &entry : plans->known) {
        const matmul_plan &plan = entry.second;
        CUBLAS(cublasLtMatmulDescDestroy(plan.operation));
        for (cublasLtMatrixLayout_t layout : {plan.first, plan.second, plan.result})
            CUBLAS(cublasLtMatrixLayoutDestroy(layout));
    }
    plans->known.clear();
}

void matmul_plans_free(matmul_plans *plans) {
    forget_plans(plans);
    CUBLAS(cublasLtDestroy(plans->handle));
    delete plans;
}

std::string matmul_library() {
    return "cuBLASLt " + library_version(cublasLtGetVersion());
}

static cudaDataType_t library_type(dtype type) {
    return type == DTYPE_F32 ? CUDA_R_32F : type == DTYPE_BF16 ? CUDA_R_16BF : CUDA_R_16F;
}

static dtype out_type(const device *on, const matmul_args &args) {
    return args.float_out ? DTYPE_F32 : on->activation_type;
}

/* The heuristic assumes 256 bytes unless it is told. */
static uint32_t alignment_of(const void *address) {
    const uintptr_t bits = reinterpret_cast<uintptr_t>(address) | 256;
    return static_cast<uint32_t>(bits & (~bits + 1));
}

/* For a row-major matrix that the product uses as [rows, columns]. */
static cublasLtMatrixLayout_t layout_of(dtype type, int64_t rows, int64_t columns, int64_t stride, bool transposed) {
    cublasLtMatrixLayout_t layout;
    CUBLAS(cublasLtMatrixLayoutCreate(&layout, library_type(type), static_cast<uint64_t>(transposed ? rows : columns),
                                      static_cast<uint64_t>(transposed ? columns : rows), stride));
    return layout;
}

template <class T> static void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, T value) {
    CUBLAS(cublasLtMatmulDescSetAttribute(operation, name, &value, sizeof value));
}

template <class T>
static void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name, T value) {
    CUBLAS(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof value));
}

static void choose_algorithm(const device *on, const matmul_args &args, matmul_plan &plan) {
    cublasLtMatmulPreference_t wishes;
    CUBLAS(cublasLtMatmulPreferenceCreate(&wishes));
    set<uint64_t>(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, GPU_LIBRARY_BYTES);
    /* A split along k adds its parts in the workspace: in floats, and in a fixed order. */
    const bool any_way = on->settings.may_vary && out_type(on, args) == DTYPE_F32;
    set<uint32_t>(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                  any_way ? CUBLASLT_REDUCTION_SCHEME_MASK : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(args.b.data));
    set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(args.a.data));
    set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(args.addend ? args.addend : args.out));
    set(wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(args.out));
    int offered = 0;
    cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(state_of(on).matmuls->handle, plan.operation, plan.first, plan.second,
                                       plan.result, plan.result, wishes, 1, &plan.choice, &offered);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED)
        check_cublas(status, "cublasLtMatmulAlgoGetHeuristic");
    plan.found = status == CUBLAS_STATUS_SUCCESS && offered > 0;
    CUBLAS(cublasLtMatmulPreferenceDestroy(wishes));
}

static matmul_plan make_plan(const device *on, const matmul_args &args) {
    matmul_plan plan = {};
    CUBLAS(cublasLtMatmulDescCreate(&plan.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set<int32_t>(plan.operation, CUBLASLT_MATMUL_DESC_TRANSA, args.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<int32_t>(plan.operation, CUBLASLT_MATMUL_DESC_TRANSB, args.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (args.bias) {
        set<uint32_t>(plan.operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
        set<const void *>(plan.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, scratch<void>(on));
    }
    plan.first = layout_of(on->activation_type, args.k, args.n, args.b.stride, args.b.transposed);
    plan.second = layout_of(on->activation_type, args.m, args.k, args.a.stride, args.a.transposed);
    plan.result = layout_of(out_type(on, args), args.m, args.n, args.out_stride, false);
    choose_algorithm(on, args, plan);
    return plan;
}

static const matmul_plan &plan_for(device *on, const matmul_args &args) {
    const size_t most_plans = 4096; /* ragged batches bring new sizes for ever */
    auto &known = state_of(on).matmuls->known;
    const std::array<int64_t, 15> key = {args.m,
                                         args.n,
                                         args.k,
                                         args.a.stride,
                                         args.b.stride,
                                         args.out_stride,
                                         args.a.transposed,
                                         args.b.transposed,
                                         args.float_out,
                                         args.bias != nullptr,
                                         args.addend != nullptr,
                                         alignment_of(args.a.data),
                                         alignment_of(args.b.data),
                                         alignment_of(args.addend),
                                         alignment_of(args.out)};
    auto found = known.find(key);
    if (found != known.end())
        return found->second;
    if (known.size() >= most_plans)
        forget_plans(state_of(on).matmuls);
    on->paths.last_prepared = true;
    return known[key] = make_plan(on, args);
}

constexpr int TILE = 16;

template <class T>
DEVICE float element(const matmul_operand &of, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    if (row >= rows || column >= columns)
        return 0;
    return load<T, 1>(of.data, of.transposed ? column * of.stride + row : row * of.stride + column).at[0];
}

/* Slow, but takes what cuBLASLt has no algorithm for: odd alignments, mostly. */
template <class T, class Out> __global__ void any_matmul_kernel(const matmul_args a) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    const int64_t across = (a.n + TILE - 1) / TILE;
    const int64_t row = blockIdx.x / across * TILE + threadIdx.y, column = blockIdx.x % across * TILE + threadIdx.x;
    float sum = 0;
    for (int64_t p = 0; p < a.k; p += TILE) {
        left[threadIdx.y][threadIdx.x] = element<T>(a.a, row, a.m, p + threadIdx.x, a.k);
        right[threadIdx.y][threadIdx.x] = element<T>(a.b, p + threadIdx.y, a.k, column, a.n);
        __syncthreads();
        EACH_OF (TILE)
            sum += left[threadIdx.y][i] * right[i][threadIdx.x];
        __syncthreads();
    }
    if (row >= a.m || column >= a.n)
        return;
    const int64_t at = row * a.out_stride + column;
    store<Out, 1>(a.out, at,
                  {sum * a.factor + (a.addend ? load<Out, 1>(a.addend, at).at[0] : 0) + (a.bias ? a.bias[column] : 0)});
}

struct narrow_op {
    const float *from;
    void *to;

    template <class T, int N> DEVICE void apply(int64_t index) const {
        store<T, N>(to, index, load<float, N>(from, index));
    }
};

static obstacle cublas_declined(const matmul_args &args) {
    return {SLOW_DECLINED,
            "cuBLASLt has no algorithm for " + std::to_string(args.m) + " x " + std::to_string(args.k) + " times " +
                std::to_string(args.k) + " x " + std::to_string(args.n) + ", and our own matmul uses no tensor cores",
            "keep the model's widths and lora_r to multiples of 8; if they are, report it with the file that gpu-check "
            "writes"};
}

/* The bias goes to the start of the scratch space. */
static void multiply(device *on, const matmul_args &args) {
    const matmul_plan &plan = plan_for(on, args);
    if (!plan.found) {
        with_type(on->activation_type, [&](auto chosen) {
            using T = typename decltype(chosen)::T;
            launch(on, args.float_out ? any_matmul_kernel<T, float> : any_matmul_kernel<T, T>,
                   {blocks_for(args.m, TILE) * blocks_for(args.n, TILE), dim3(TILE, TILE)}, args);
        });
        note_own_call(on, PATH_MATMUL_FALLBACK, PATH_MATMUL_FALLBACK, cublas_declined(args));
        return;
    }
    if (args.bias) /* the library wants it aligned, and in the result's type */
        each_element(on, out_type(on, args), narrow_op{args.bias, scratch<void>(on)}, args.n, {{args.n}, {args.bias}});
    const float beta = args.addend ? 1 : 0;
    CUBLAS(cublasLtMatmul(state_of(on).matmuls->handle, plan.operation, &args.factor, args.b.data, plan.first,
                          args.a.data, plan.second, &beta, args.addend ? args.addend : args.out, plan.result, args.out,
                          plan.result, &plan.choice.algo, on->workspace, GPU_LIBRARY_BYTES, main_stream(on)));
    device_note_call(on, PATH_MATMUL_CUBLASLT);
}

struct widen_op {
    const void *from;
    int64_t from_stride, to_stride;
    float *to;

    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        store<float, N>(to, row * to_stride + column, load<T, N>(from, row * from_stride + column));
    }
};

/* Frozen 16-bit weights under fp32: both operands must have one type, so b is widened, some stored rows at a time. */
static void multiply_widening(device *on, const matmul_args &whole) {
    const int64_t rows = whole.b.transposed ? whole.n : whole.k, columns = whole.b.transposed ? whole.k : whole.n;
    const int64_t stride = round_up(columns, 8), bias_floats = round_up(whole.bias ? whole.n : 0, 64);
    const int64_t most = (SCRATCH_BYTES / static_cast<int64_t>(sizeof(float)) - bias_floats) / stride / 8 * 8;
    CHECK(on->activation_type == DTYPE_F32 && most > 0);
    float *wide = scratch<float>(on) + bias_floats;
    for (int64_t first = 0; first < rows; first += most) {
        const int64_t count = std::min(most, rows - first);
        const void *from = static_cast<const uint16_t *>(whole.b.data) + first * whole.b.stride;
        each_pack(on, whole.b_type, widen_op{from, whole.b.stride, stride, wide}, count, columns,
                  {{columns, whole.b.stride}, {from}});
        matmul_args part = whole;
        part.b = {wide, stride, whole.b.transposed};
        if (whole.b.transposed) {
            part.n = count;
            part.out = static_cast<float *>(whole.out) + first;
            part.addend = whole.addend ? static_cast<const float *>(whole.addend) + first : nullptr;
            part.bias = whole.bias ? whole.bias + first : nullptr;
        } else {
            part.k = count;
            part.a.data = static_cast<const float *>(whole.a.data) + first * (whole.a.transposed ? whole.a.stride : 1);
            part.addend = first ? whole.out : whole.addend;
            part.bias = first ? nullptr : whole.bias;
        }
        multiply(on, part);
    }
}

struct decode_op {
    dtype type;
    const void *from;
    int64_t first, from_stride, to_stride;
    void *to;

    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        store<T, N>(to, row * to_stride + column, decode<N>(type, from, first + row * from_stride + column));
    }
};

/* 4-bit weights are decoded into the scratch space, some of the result's columns at a time. So no sum is cut, and the
 * buffer is small enough to stay in a large L2. */
static void multiply_decoding(device *on, const matmul_args &whole) {
    const int64_t bias_floats = round_up(whole.bias ? whole.n : 0, 64), size = activation_bytes(on, 1);
    const int64_t room = (SCRATCH_BYTES - bias_floats * static_cast<int64_t>(sizeof(float))) / size / whole.k;
    const int64_t unit = room >= 128 ? 128 : FOUR_BIT_RUN, pieces = divide_up(whole.n, room / unit * unit);
    const int64_t most = round_up(divide_up(whole.n, pieces), unit), out_size = whole.float_out ? 4 : size;
    const bool transposed = whole.b.transposed;
    void *decoded = scratch<float>(on) + bias_floats;
    for (int64_t first = 0; first < whole.n; first += most) {
        matmul_args part = whole;
        part.n = std::min(most, whole.n - first);
        part.b = {decoded, transposed ? whole.k : part.n, transposed};
        part.b_type = on->activation_type;
        part.out = static_cast<char *>(whole.out) + first * out_size;
        part.addend = whole.addend ? static_cast<const char *>(whole.addend) + first * out_size : nullptr;
        part.bias = whole.bias ? whole.bias + first : nullptr;
        const decode_op op = {whole.b_type,   whole.b.data,  transposed ? first * whole.b.stride : first,
                              whole.b.stride, part.b.stride, decoded};
        each_pack(on, on->activation_type, op, transposed ? part.n : whole.k, part.b.stride, {});
        multiply(on, part);
    }
}

KERNEL(matmul) {
    CHECK(dtype_is_float(args->b_type) || (dtype_is_four_bit(args->b_type) && args->b.stride % FOUR_BIT_RUN == 0));
    if (args->m == 0 || args->n == 0)
        return;
    if (args->b_type == on->activation_type)
        multiply(on, *args);
    else if (multiply_few_rows(on, *args))
        return;
    else if (dtype_is_four_bit(args->b_type))
        multiply_decoding(on, *args);
    else
        multiply_widening(on, *args);
}

} // namespace cuda_plugin
