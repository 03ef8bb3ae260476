/* One call of cuDNN's attention, in either direction: what is asked of it, and the tables and copies around it. */
#pragma once

#include "compute/cuda/comparison.h"
#include "compute/cudnn/fused_library.h"

namespace cuda_plugin {

struct fused_call {
    device *on;
    const attention_args &a;
    const attention_grad_args *g; /* NULL forward */
    fused_request request;
    int64_t groups;           /* of request.records equal records, one run each */
    fused_buffers buffers;    /* of the first group */
    int64_t room_bytes;       /* left for the library; negative if the workspace is not meant for it */
    int64_t score_room_bytes; /* of that, for the scores that a fixed order keeps */
};

fused_call fused_call_for(device *on, const attention_args &a, const attention_grad_args *g);
bool fused_run(const fused_call &call, const fused_library &library, fused_handle *handle, fused_plan *plan,
               fused_cause &why);
void fused_run_ours(const fused_call &call);
/* Runs both, and leaves cuDNN's result. `why` is set if that is DIFFERENT. */
finding fused_check(const fused_call &call, const fused_library &library, fused_handle *handle, fused_plan *plan,
                    fused_cause &why);

} // namespace cuda_plugin
