#if !defined(__CUDA_ARCH__) || ($condition)
#define LOOMTUNE_HAS_INSTRUCTIONS 1
#else
#define LOOMTUNE_HAS_INSTRUCTIONS 0
#endif
#pragma nv_diag_suppress 177, 550
static constexpr int architectures[] = {__CUDA_ARCH_LIST__};
static_assert(architectures[sizeof architectures / sizeof(int) - 1] >= $lowest, "Build with: $command");
