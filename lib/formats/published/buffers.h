/* Older encoders' files hold integers that the model computes, and that transformers ignores. */
#pragma once

/* The ends of those tensors' names. */
static const char *const encoder_buffers[] = {"embeddings.position_ids", "embeddings.token_type_ids"};
