/* The rates that a GPU's utilisation is measured against. */
#pragma once

/* Dense bf16 operations a second with float32 sums, for the name that the driver gives; 0 for a model not listed. */
double gpu_peak_flops(const char *name);
