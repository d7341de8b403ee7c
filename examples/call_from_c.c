// loomtune tune examples/modules/rms_norm.py --target cpu
// loomtune export examples/modules/rms_norm.py --format c -o rms_norm.c
// gcc -O2 -march=native -fopenmp -I. examples/call_from_c.c rms_norm.c -lm -o call_from_c
#include <math.h>
#include <stdio.h>

#include "rms_norm.h"

enum { TOKENS = 5, WIDTH = 1024 };
static float x[TOKENS * WIDTH], scale[WIDTH], y[TOKENS * WIDTH];

int main(void) {
  // Each row is one magnitude with alternating signs, so it normalises to 1 and -1.
  for (int at = 0; at < TOKENS * WIDTH; ++at) x[at] = (at / WIDTH + 1) * (at % 2 ? -1 : 1), scale[at % WIDTH] = 3;

  rms_norm_state state = {0};
  int status = rms_norm_launch(&state, x, scale, y, TOKENS);
  rms_norm_release(&state);
  if (status != LOOMTUNE_OK) return printf("the launch failed with status %d\n", status), 1;

  for (int at = 0; at < TOKENS * WIDTH; ++at)
    if (!(fabsf(y[at] - (at % 2 ? -3 : 3)) < 1e-4f)) return printf("y[%d] is %g\n", at, y[at]), 1;
  puts("rms_norm gives the right result");
}
