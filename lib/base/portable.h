/* For the few headers that CUDA code includes too. */
#pragma once

/* An inline function that a GPU kernel may call. */
#ifdef __CUDACC__
#define PORTABLE static inline __host__ __device__
#else
#define PORTABLE static inline
#endif

#define NO_RETURN __attribute__((noreturn))
