// CUTLASS includes this. A CUDA toolkit without cuRAND finds it here, and so in NVIDIA's wheel.
#include "../../../nvidia/cu13/include/curand_kernel.h"
