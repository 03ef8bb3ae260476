#include <cudnn_frontend.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <memory>
#include <stdexcept>
#include <unordered_map>

#include "compute/cudnn/convolution_library.h"

namespace fe = cudnn_frontend;
using tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

struct fused_plan {
    fused_request request{};
    fe::graph::Graph graph;
};

struct fused_handle {
    cudnnHandle_t cudnn = nullptr;
    std::list<fused_plan> plans;
};

namespace {

/* Each tensor's id. That of its table of starts is STARTS more. */
enum : int64_t { Q = 1, K, V, OUT, LOG_SUM, OUT_GRAD, Q_GRAD, K_GRAD, V_GRAD, Q_LENGTHS, KEY_LENGTHS, STARTS = 100 };

void require(fe::error_t status) {
    if (status.is_bad())
        throw std::runtime_error(status.get_message());
}

void require(cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS)
        throw std::runtime_error(cudnnGetErrorString(status));
}

/* No exception leaves the plug-in. */
template <class Body> bool attempt(fused_cause &why, const Body &body) {
    try {
        body();
        return true;
    } catch (const std::exception &cause) {
        snprintf(why, sizeof why, "%s", cause.what());
        return false;
    }
}

class builder {
  public:
    explicit builder(fused_plan &plan) : r(plan.request), graph(plan.graph) {}

    void forward() {
        auto options = masked(fe::graph::SDPA_attributes().set_generate_stats(true));
        auto [out, log_sum] = graph.sdpa(input(Q), input(K), input(V), options);
        describe(out, OUT)->set_output(true);
        describe(log_sum, LOG_SUM)->set_output(true);
    }

    void backward() {
        auto options = masked(fe::graph::SDPA_backward_attributes().set_deterministic_algorithm(r.deterministic != 0));
        if (r.ragged) /* or the workspace is sized for records x length */
            options.set_max_total_seq_len_q(r.tokens).set_max_total_seq_len_kv(r.tokens);
        auto [q, k, v] =
            graph.sdpa_backward(input(Q), input(K), input(V), input(OUT), input(OUT_GRAD), input(LOG_SUM), options);
        describe(q, Q_GRAD)->set_output(true);
        describe(k, K_GRAD)->set_output(true);
        describe(v, V_GRAD)->set_output(true);
    }

  private:
    const fused_request &r;
    fe::graph::Graph &graph;
    std::unordered_map<int64_t, tensor> starts;

    tensor list(int64_t id, int64_t count, fe::DataType_t type) {
        return graph.tensor(fe::graph::Tensor_attributes()
                                .set_name("list" + std::to_string(id))
                                .set_uid(id)
                                .set_dim({count, 1, 1, 1})
                                .set_stride({1, 1, 1, 1})
                                .set_data_type(type));
    }

    /* Sizes go as (record, head, token, element), whatever the strides. A gradient lies as its tensor does. */
    tensor describe(const tensor &made, int64_t id) {
        const bool apart = id >= K_GRAD && fused_keeps_keys_apart(r);
        const int64_t like = apart ? id : id == OUT_GRAD ? OUT : id >= Q_GRAD ? id - Q_GRAD + Q : id;
        const int64_t heads = apart || like == K || like == V ? r.kv_heads : r.heads;
        const int64_t row = (apart || like == OUT ? heads : r.heads + 2 * r.kv_heads) * r.head_width;
        made->set_uid(id);
        if (id != LOG_SUM)
            made->set_dim({r.records, heads, r.length, r.head_width})
                .set_stride({r.length * row, r.head_width, row, 1});
        else
            made->set_dim({r.records, heads, r.length, 1})
                .set_stride({heads * r.length, r.ragged ? 1 : r.length, r.ragged ? heads : 1, 1})
                .set_data_type(fe::DataType_t::FLOAT);
        if (r.ragged && !starts[like])
            starts[like] = list(STARTS + like, r.records + 1, fe::DataType_t::INT64);
        if (r.ragged)
            made->set_ragged_offset(starts[like]);
        return made;
    }

    tensor input(int64_t id) {
        return describe(graph.tensor(fe::graph::Tensor_attributes().set_name("input" + std::to_string(id))), id);
    }

    template <class Options> Options masked(Options options) {
        options.set_name("attention").set_attn_scale(static_cast<float>(r.scale));
        options.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT);
        /* The right bound is the last key that is seen, and the left bound the first that is not. */
        if (r.window || !r.bidirectional)
            options.set_diagonal_band_right_bound(r.bidirectional ? static_cast<int>(r.window - 1) : 0);
        if (r.window)
            options.set_diagonal_band_left_bound(static_cast<int>(r.window));
        if (r.ragged)
            options.set_padding_mask(true)
                .set_seq_len_q(list(Q_LENGTHS, r.records, fe::DataType_t::INT32))
                .set_seq_len_kv(list(KEY_LENGTHS, r.records, fe::DataType_t::INT32));
        return options;
    }
};

/* The frontend's only switch for keeping no scores is this variable. It is put into the environment once, and then
 * changed in place. */
char score_limit[] = "CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT=-1";

/* The frontend only prefers the engine that then keeps the order, and would go on to others that do not. */
void build_ordered_engine(fe::graph::Graph &graph) {
    int64_t engine = 0;
    std::unordered_map<fe::KnobType_t, int64_t> knobs;
    require(graph.get_engine_and_knobs_at_index(0, engine, knobs));
    if (engine != 6 || knobs[fe::KnobType_t::STAGES] != 4)
        throw std::runtime_error("it has no engine that adds in a fixed order and keeps no scores");
    require(graph.build_plan_at_index(0));
}

void close_library(fused_handle *self) {
    self->plans.clear();
    if (self->cudnn && cudnnDestroy(self->cudnn) != CUDNN_STATUS_SUCCESS)
        fputs("cuDNN's handle could not be closed\n", stderr);
    delete self;
}

fused_handle *open_library(void *stream, fused_cause &why) {
    putenv(score_limit);
    auto *self = new fused_handle();
    auto connect = [&] {
        require(cudnnCreate(&self->cudnn));
        require(cudnnSetStream(self->cudnn, static_cast<cudaStream_t>(stream)));
    };
    if (attempt(why, connect))
        return self;
    close_library(self);
    return nullptr;
}

fused_plan *make_plan(fused_handle *self, const fused_request &request, int64_t &workspace_bytes, fused_cause &why) {
    fused_plan &plan = self->plans.emplace_back();
    plan.request = request;
    auto build = [&] {
        fe::graph::Graph &graph = plan.graph;
        graph.set_io_data_type(request.is_bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
            .set_intermediate_data_type(fe::DataType_t::FLOAT)
            .set_compute_data_type(fe::DataType_t::FLOAT);
        snprintf(strchr(score_limit, '=') + 1, 3, "%s", request.keeps_no_scores ? "0" : "-1");
        if (request.gradient)
            builder(plan).backward();
        else
            builder(plan).forward();
        require(graph.validate());
        require(graph.build_operation_graph(self->cudnn));
        require(graph.create_execution_plans({fe::HeurMode_t::A}));
        require(graph.check_support(self->cudnn));
        if (request.keeps_no_scores)
            build_ordered_engine(graph);
        else
            require(graph.build_plans(self->cudnn));
        require(graph.get_workspace_size(workspace_bytes));
    };
    if (attempt(why, build))
        return &plan;
    self->plans.pop_back();
    return nullptr;
}

bool run_plan(fused_handle *self, fused_plan *plan, const fused_buffers &in, fused_cause &why) {
    const fused_request &r = plan->request;
    std::unordered_map<int64_t, void *> at = {{OUT, in.out}, {LOG_SUM, in.log_sum}};
    auto split = [&](int64_t query_id, void *rows) {
        auto *queries = static_cast<uint16_t *>(rows);
        at[query_id] = queries;
        at[query_id + 1] = queries + r.heads * r.head_width;
        at[query_id + 2] = queries + (r.heads + r.kv_heads) * r.head_width;
    };
    split(Q, in.qkv);
    if (r.gradient) {
        split(Q_GRAD, in.qkv_grad);
        at[OUT_GRAD] = in.out_grad;
    }
    if (r.ragged) {
        at[Q_LENGTHS] = at[KEY_LENGTHS] = in.lengths;
        at[STARTS + Q] = at[STARTS + K] = at[STARTS + V] = in.qkv_starts;
        at[STARTS + OUT] = in.out_starts;
        at[STARTS + LOG_SUM] = in.log_sum_starts;
    }
    if (fused_keeps_keys_apart(r)) {
        at[K_GRAD] = in.key_grad;
        at[V_GRAD] = in.value_grad;
        at[STARTS + K_GRAD] = at[STARTS + V_GRAD] = in.key_starts;
    }
    return attempt(why, [&] { require(plan->graph.execute(self->cudnn, at, in.workspace)); });
}

} // namespace

extern "C" __attribute__((visibility("default"))) const fused_library gradpipe_plugin = {
    open_library, close_library, cudnnGetVersion, make_plan, run_plan, &cudnn_convolutions};
