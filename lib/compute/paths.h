/* Which way a GPU's calls went: through NVIDIA's library, or through a kernel of our own. Where ours stood in for a
 * faster one that a user could have, the cause and the cure are kept, to be said if that path costs real time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* `fallback` is our own kernel where the library should have served. */
/* clang-format off */
#define KERNEL_PATHS(P) \
    P(MATMUL_CUBLASLT, "matmul", "cublaslt") P(MATMUL_OWN, "matmul", "own") \
    P(MATMUL_FALLBACK, "matmul", "fallback") \
    P(ATTENTION_CUDNN, "attention", "cudnn") P(ATTENTION_OWN, "attention", "own") \
    P(ATTENTION_FALLBACK, "attention", "fallback") \
    P(ATTENTION_GRAD_CUDNN, "attention_grad", "cudnn") P(ATTENTION_GRAD_OWN, "attention_grad", "own") \
    P(ATTENTION_GRAD_FALLBACK, "attention_grad", "fallback") \
    P(CONVOLUTION_CUDNN, "convolution", "cudnn") P(CONVOLUTION_OWN, "convolution", "own") \
    P(CONVOLUTION_FALLBACK, "convolution", "fallback") \
    P(GROUPED_MATMUL_OWN, "grouped_matmul", "own") P(GROUPED_WEIGHT_GRAD_OWN, "grouped_weight_grad", "own") \
    P(PASS_GRAPH, "pass", "graph") P(PASS_LAUNCHED, "pass", "launched")
/* clang-format on */

#define PATH_CONSTANT(constant, kernel, name) PATH_##constant,
typedef enum { KERNEL_PATHS(PATH_CONSTANT) PATH_COUNT } kernel_path;
#undef PATH_CONSTANT

const char *kernel_path_kernel(kernel_path path);
const char *kernel_path_name(kernel_path path);

typedef struct {
    int64_t of[PATH_COUNT];
} path_counts;

/* Adds `more`, `times` times. */
void path_counts_add(path_counts *total, const path_counts *more, int64_t times);
/* As records have them: {kernel: {path: calls}}, without zeros. */
struct json_t *path_counts_json(const path_counts *counts);

typedef enum {
    SLOW_BY_SETTING, /* the model, an option or the library's version rules the library out */
    SLOW_DECLINED,   /* it should have served, and is missing or declined */
    SLOW_WRONG,      /* it served, and its result was wrong */
} slow_kind;

typedef struct {
    kernel_path path;
    slow_kind kind;
    const char *cure; /* static */
    char cause[640];  /* of the first such call */
    double seconds;   /* in the last profile */
    bool reported;    /* for the reader to set */
} slow_path;

typedef struct {
    path_counts calls;  /* for the reader to clear */
    slow_path slow[32]; /* one for each path, kind and cure */
    int slow_count;
    /* Of the last call, for the profile, which clears them. */
    kernel_path last;
    slow_path *last_slow;
    bool last_prepared; /* it also built or checked a plan, so its time says nothing */
} path_log;
