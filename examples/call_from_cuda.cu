// loomtune tune examples/modules/rms_norm.py --target cuda
// loomtune export examples/modules/rms_norm.py --format cuda -o rms_norm.cu
// nvcc -arch=sm_90a -I. examples/call_from_cuda.cu rms_norm.cu -o call_from_cuda
#include <cmath>
#include <cstdio>

#include "rms_norm.h"

constexpr int TOKENS = 5, WIDTH = 1024;
__managed__ __align__(16) float x[TOKENS * WIDTH];
__managed__ __align__(16) float scale[WIDTH];
__managed__ __align__(16) float y[TOKENS * WIDTH];

int main() {
  // Each row is one magnitude with alternating signs, so it normalises to 1 and -1.
  for (int at = 0; at < TOKENS * WIDTH; ++at) x[at] = (at / WIDTH + 1) * (at % 2 ? -1 : 1), scale[at % WIDTH] = 3;

  rms_norm_state state = {};
  int status = rms_norm_launch(&state, x, scale, y, TOKENS, cudaStreamPerThread);
  if (status == LOOMTUNE_OK) status = cudaStreamSynchronize(cudaStreamPerThread);
  rms_norm_release(&state);
  if (status != LOOMTUNE_OK) return printf("the launch failed with status %d\n", status), 1;

  for (int at = 0; at < TOKENS * WIDTH; ++at)
    if (!(std::fabs(y[at] - (at % 2 ? -3 : 3)) < 1e-4f)) return printf("y[%d] is %g\n", at, y[at]), 1;
  puts("rms_norm gives the right result");
}
