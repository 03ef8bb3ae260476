/* A linear layer's product under LoRA and DoRA, on plain buffers, for the linear op, the embedding and the head.
 *
 * With z = x W^T + scale * x A^T B^T, LoRA gives z, and DoRA gives z times magnitude / |W + scale B A|, output by
 * output. That norm gets no gradient. Under dropout, as in peft, DoRA takes z of the dropped input d, and adds
 * (x - d) W^T. */
#pragma once

#include "nn/ops/ops.h"
#include "nn/ops/products.h"

typedef struct {
    const linear_layer *layer;
    product base;      /* of the layer's own weight; its factor applies to all of z */
    int64_t first_row; /* of x, among the rows that the dropout masks count */
    const activation *x;
    int64_t x_bytes; /* of a buffer that has room for x */
    /* Forward fills these two, and backward overwrites them. */
    activation *lowered;  /* [rows, all ranks]: dropout(x) A^T */
    activation *unscaled; /* laid out as the result: z, under DoRA alone */
} lora_product;

/* Before a pass uses a layer: brings DoRA's factors up to date with the weights. It does nothing for plain LoRA. */
void lora_prepare(tape *t, const linear_layer *layer);
/* out = the product + addend + bias. Those two may be NULL, and so may `out`, if only backward will follow. A layer
 * without LoRA gives its plain product. */
void lora_forward(tape *t, const lora_product *p, const activation *addend, const float *bias, activation *out);
/* Adds to the adapter's gradients, and writes x's to `x_grad`, unless that is NULL. It may be x itself only for a layer
 * without LoRA. */
void lora_backward(tape *t, const lora_product *p, const activation *out_grad, activation *x_grad, bool accumulate);
