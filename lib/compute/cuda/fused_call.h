/* One call of cuDNN's attention, in either direction: what is asked of it, and the tables and copies around it. */
#pragma once

#include "compute/cuda/common.h"
#include "compute/cudnn/fused_library.h"

namespace cuda_plugin {

/* With more, most of each run is padding. */
constexpr int64_t MOST_GROUPS = 16;

struct fused_call {
    device *on;
    const attention_args &a;
    const attention_grad_args *g; /* NULL forward */
    fused_request request;
    int64_t groups;        /* of request.records, one run each */
    fused_buffers buffers; /* with the first group's tables */
    int64_t room_bytes;    /* left for the library; negative if the workspace is not meant for it */
};

fused_call fused_call_for(device *on, const attention_args &a, const attention_grad_args *g);
bool fused_run(const fused_call &call, const fused_library &library, fused_handle *handle, fused_plan *plan,
               fused_cause &why);

} // namespace cuda_plugin
