#include "compute/nvidia/gpu_peak.h"

#include "base/text.h"

/* NVIDIA's figures. Some smaller cards have the rate of a larger one of its kind, scaled by
 * multiprocessors and boost clock. GeForce cards sum in float32 at half the rate that they advertise for 16 bits. */
static const struct {
    const char *name;
    double teraflops;
} models[] = {
    {"Tesla T4", 65},
    {"A100-PCIE-40GB", 312},
    {"A100-PCIE-80GB", 312},
    {"A100 80GB PCIe", 312},
    {"A100-SXM4-40GB", 312},
    {"A100-SXM4-80GB", 312},
    {"A10", 125},
    {"A30", 165},
    {"A40", 149.7},
    {"L4", 121},
    {"L20", 119.5},
    {"L40", 181},
    {"L40S", 362},
    {"H100 80GB HBM3", 989},
    {"H100 PCIe", 756},
    {"H100 NVL", 835},
    {"H200", 989},
    {"H200 NVL", 835},
    {"GH200 120GB", 989},
    {"GH200 480GB", 989},
    {"GH200 144G HBM3e", 989},
    {"H800", 989},
    {"H20", 148},
    {"B200", 2250},

    {"RTX A4000", 76.7},
    {"RTX A5000", 111.1},
    {"RTX A6000", 154.8},
    {"RTX 4000 Ada Generation", 106.9},
    {"RTX 5000 Ada Generation", 261.1},
    {"RTX 6000 Ada Generation", 364.2},
    {"RTX PRO 6000 Blackwell Workstation Edition", 503.8},
    {"RTX PRO 6000 Blackwell Max-Q Workstation Edition", 438.9},

    {"GeForce RTX 3060", 25.5},
    {"GeForce RTX 3060 Ti", 32.4},
    {"GeForce RTX 3070", 40.6},
    {"GeForce RTX 3070 Ti", 43.5},
    {"GeForce RTX 3080", 59.5},
    {"GeForce RTX 3080 Ti", 68.2},
    {"GeForce RTX 3090", 71},
    {"GeForce RTX 3090 Ti", 80},
    {"GeForce RTX 4060", 30.2},
    {"GeForce RTX 4060 Ti", 44.1},
    {"GeForce RTX 4070", 58.3},
    {"GeForce RTX 4070 SUPER", 71},
    {"GeForce RTX 4070 Ti", 80.2},
    {"GeForce RTX 4070 Ti SUPER", 88.2},
    {"GeForce RTX 4080", 97.5},
    {"GeForce RTX 4080 SUPER", 104.4},
    {"GeForce RTX 4090", 165.2},
    {"GeForce RTX 5060", 38.4},
    {"GeForce RTX 5060 Ti", 47.4},
    {"GeForce RTX 5070", 61.7},
    {"GeForce RTX 5070 Ti", 87.9},
    {"GeForce RTX 5080", 112.6},
    {"GeForce RTX 5090", 209.5},
};

/* Only a whole name matches: one more word, as in "Laptop GPU" or "MIG 1g.5gb", makes another device. */
double gpu_peak_flops(const char *name) {
    const char *maker = "NVIDIA ", *model = text_starts(name, maker) ? name + strlen(maker) : name;
    for (size_t i = 0; i < COUNT(models); i++)
        if (text_equal(model, models[i].name))
            return models[i].teraflops * 1e12;
    return 0;
}
