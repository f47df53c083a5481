// The float8 storage types. NV_E4M3_SATURATES says whether this torch turns overflow into 448 or into NaN.

namespace nv {

struct e4m3 { unsigned char bits; };
struct e5m2 { unsigned char bits; };

// Rounds a magnitude that is in range to the nearest with these many mantissa bits, ties to even.
template <int MANTISSA, int BIAS> NV_DEVICE unsigned round_magnitude(float x) {
  constexpr int dropped = 23 - MANTISSA;
  const unsigned bits = bit_cast<unsigned>(x), rebias = (127u - BIAS) << 23;
  if (bits < rebias + (1u << 23)) {  // subnormal: adding a large number does the rounding
    const unsigned large = rebias + ((dropped + 1u) << 23);
    return bit_cast<unsigned>(x + bit_cast<float>(large)) - large;
  }
  return (bits - rebias + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

template <> struct Stored<e4m3> {
  using Register = float;
  static NV_DEVICE float widen(e4m3 x) {
    const unsigned magnitude = x.bits & 0x7f, sign = (x.bits & 0x80) << 8;
    return half_to_float(sign | (magnitude == 0x7f ? 0x7e00 : magnitude << 7)) * 256;
  }
  static NV_DEVICE e4m3 narrow(float x) {
#ifdef NV_HAS_FLOAT8
    const unsigned saturated = floats_to_e4m3(x, 0);
#else
    const unsigned magnitude = x != x ? 0x7f : round_magnitude<3, 7>(minimum(fabsf(x), 448.f));
    const unsigned saturated = magnitude | (bit_cast<unsigned>(x) >> 24 & 0x80);
#endif
    return {(unsigned char)(!NV_E4M3_SATURATES && fabsf(x) > 464 ? saturated | 0x7f : saturated)};
  }
};

#ifdef NV_HAS_FLOAT8
NV_DEVICE void pack_two(e4m3* to, float a, float b) {
  unsigned short pair = floats_to_e4m3(a, b);
  if (!NV_E4M3_SATURATES) pair |= (fabsf(a) > 464 ? 0x7f : 0) | (fabsf(b) > 464 ? 0x7f00 : 0);
  copy<2>(to, &pair);
}
#endif

template <> struct Stored<e5m2> {
  using Register = float;
  static NV_DEVICE float widen(e5m2 x) { return half_to_float(x.bits << 8); }
  static NV_DEVICE e5m2 narrow(float x) {
    const unsigned magnitude = x != x ? 0x7f : round_magnitude<2, 15>(minimum(fabsf(x), 65536.f));
    return {(unsigned char)(magnitude | (bit_cast<unsigned>(x) >> 24 & 0x80))};
  }
};

}  // namespace nv
