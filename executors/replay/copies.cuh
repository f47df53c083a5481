// Up to COPIES copies between fixed addresses and moving ones. Each block copies BLOCK_BYTES of one of them.

using u64 = unsigned long long;

struct alignas(8) Params {
  u64 moving[COPIES], fixed[COPIES], bytes[COPIES];
  unsigned first_block[COPIES];
  unsigned inward;  // whether the fixed side is written
};

NV_KERNEL(THREADS, 1) replay_copies(NV_PARAMS Params p) {
  unsigned copy = 0;
  for (unsigned step = COPIES / 2; step; step /= 2)
    if (p.first_block[copy + step] <= blockIdx.x) copy += step;
  const u64 start = (u64)(blockIdx.x - p.first_block[copy]) * BLOCK_BYTES, left = p.bytes[copy] - start;
  const u64 to = (p.inward ? p.fixed[copy] : p.moving[copy]) + start;
  const u64 from = (p.inward ? p.moving[copy] : p.fixed[copy]) + start;
  const unsigned bytes = left < BLOCK_BYTES ? left : BLOCK_BYTES, vectors = (to | from) % 16 ? 0 : bytes / 16;

  constexpr unsigned EACH = BLOCK_BYTES / 16 / THREADS;
  uint4 held[EACH];
#pragma unroll
  for (unsigned k = 0; k < EACH; ++k)
    if (k * THREADS + threadIdx.x < vectors) held[k] = ((const uint4*)from)[k * THREADS + threadIdx.x];
#pragma unroll
  for (unsigned k = 0; k < EACH; ++k)
    if (k * THREADS + threadIdx.x < vectors) ((uint4*)to)[k * THREADS + threadIdx.x] = held[k];
  for (unsigned i = vectors * 16 + threadIdx.x; i < bytes; i += THREADS) ((char*)to)[i] = ((const char*)from)[i];
}
