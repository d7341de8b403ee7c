// The variant that was tuned nearest to these sizes, by ratio. Each is right for every size.
static int nearest_variant(const int64_t *sizes) {
  static const double samples[][$symbol_count] = {$samples};
  int nearest = 0;
  double least = 0;
  for (int variant = 0; variant < $variant_count; ++variant) {
    double ratio = 1;
    for (int symbol = 0; symbol < $symbol_count; ++symbol) {
      double one = samples[variant][symbol] + 1, other = (double)sizes[symbol] + 1;
      ratio *= one > other ? one / other : other / one;
    }
    if (!variant || ratio < least) nearest = variant, least = ratio;
  }
  return nearest;
}
