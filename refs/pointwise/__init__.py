"""Refs that compute each element of the result from the same element of their operands."""

# isort: off
# fmt: off
from refs.pointwise.arithmetic import (
    add, add_, addcdiv, addcdiv_, addcmul, addcmul_, div, div_, float_power, float_power_, floor_divide, floor_divide_,
    fmod, fmod_, lerp, lerp_, mul, mul_, pow, pow_, remainder, remainder_, rfloordiv, rpow, rsub, rtruediv, sub, sub_,
    true_divide, true_divide_, trunc_divide,
)
from refs.pointwise.binary import (
    atan2, atan2_, copysign, copysign_, frexp, gcd, gcd_, hypot, hypot_, lcm, lcm_, ldexp, ldexp_, logaddexp,
    logaddexp2, nextafter, nextafter_, xlogy, xlogy_,
)
from refs.pointwise.bitwise import (
    bitwise_and, bitwise_and_, bitwise_left_shift, bitwise_left_shift_, bitwise_not, bitwise_not_, bitwise_or,
    bitwise_or_, bitwise_right_shift, bitwise_right_shift_, bitwise_xor, bitwise_xor_, logical_and, logical_and_,
    logical_not, logical_not_, logical_or, logical_or_, logical_xor, logical_xor_,
)
from refs.pointwise.casts import (
    bfloat16, bool, byte, cdouble, cfloat, chalf, char, double, float, half, int, long, short,
)
from refs.pointwise.comparison import (
    eq, eq_, ge, ge_, gt, gt_, isclose, isfinite, isinf, isnan, isneginf, isposinf, isreal, le, le_, lt, lt_, ne, ne_,
    signbit,
)
from refs.pointwise.complex_numbers import (
    angle, complex, conj, conj_physical, conj_physical_, imag, is_complex, polar, real,
)
from refs.pointwise.copies import clone, copy_, copy_to, fill, fill_, item, to, zero, zero_
from refs.pointwise.quantization import fake_quantize_per_channel_affine, fake_quantize_per_tensor_affine
from refs.pointwise.selection import (
    clamp, clamp_, clamp_max, clamp_max_, clamp_min, clamp_min_, fmax, fmin, heaviside, heaviside_, masked_fill,
    masked_fill_, maximum, minimum, nan_to_num, nan_to_num_, where,
)
from refs.pointwise.unary import (
    abs, abs_, acos, acos_, acosh, acosh_, asin, asin_, asinh, asinh_, atan, atan_, atanh, atanh_, ceil, ceil_, cos,
    cos_, cosh, cosh_, deg2rad, deg2rad_, erf, erf_, erfc, erfc_, erfinv, erfinv_, exp, exp2, exp2_, exp_, expm1,
    expm1_, floor, floor_, frac, frac_, lgamma, lgamma_, log, log10, log10_, log1p, log1p_, log2, log2_, log_, neg,
    neg_, positive, rad2deg, rad2deg_, reciprocal, reciprocal_, round, round_, rsqrt, rsqrt_, sgn, sgn_, sigmoid,
    sigmoid_, sign, sign_, sin, sin_, sinc, sinc_, sinh, sinh_, sqrt, sqrt_, square, square_, tan, tan_, tanh, tanh_,
    trunc, trunc_,
)

__all__ = [
    "abs", "abs_", "acos", "acos_", "acosh", "acosh_", "add", "add_", "addcdiv", "addcdiv_", "addcmul", "addcmul_",
    "angle", "asin", "asin_", "asinh", "asinh_", "atan", "atan2", "atan2_", "atan_", "atanh", "atanh_", "bfloat16",
    "bitwise_and", "bitwise_and_", "bitwise_left_shift", "bitwise_left_shift_", "bitwise_not", "bitwise_not_",
    "bitwise_or", "bitwise_or_", "bitwise_right_shift", "bitwise_right_shift_", "bitwise_xor", "bitwise_xor_", "bool",
    "byte", "cdouble", "ceil", "ceil_", "cfloat", "chalf", "char", "clamp", "clamp_", "clamp_max", "clamp_max_",
    "clamp_min", "clamp_min_", "clone", "complex", "conj", "conj_physical", "conj_physical_", "copy_", "copy_to",
    "copysign", "copysign_", "cos", "cos_", "cosh", "cosh_", "deg2rad", "deg2rad_", "div", "div_", "double", "eq",
    "eq_", "erf", "erf_", "erfc", "erfc_", "erfinv", "erfinv_", "exp", "exp2", "exp2_", "exp_", "expm1", "expm1_",
    "fake_quantize_per_channel_affine", "fake_quantize_per_tensor_affine", "fill", "fill_", "float", "float_power",
    "float_power_", "floor", "floor_", "floor_divide", "floor_divide_", "fmax", "fmin", "fmod", "fmod_", "frac",
    "frac_", "frexp", "gcd", "gcd_", "ge", "ge_", "gt", "gt_", "half", "heaviside", "heaviside_", "hypot", "hypot_",
    "imag", "int", "is_complex", "isclose", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal", "item",
    "lcm", "lcm_", "ldexp", "ldexp_", "le", "le_", "lerp", "lerp_", "lgamma", "lgamma_", "log", "log10", "log10_",
    "log1p", "log1p_", "log2", "log2_", "log_", "logaddexp", "logaddexp2", "logical_and", "logical_and_", "logical_not",
    "logical_not_", "logical_or", "logical_or_", "logical_xor", "logical_xor_", "long", "lt", "lt_", "masked_fill",
    "masked_fill_", "maximum", "minimum", "mul", "mul_", "nan_to_num", "nan_to_num_", "ne", "ne_", "neg", "neg_",
    "nextafter", "nextafter_", "polar", "positive", "pow", "pow_", "rad2deg", "rad2deg_", "real", "reciprocal",
    "reciprocal_", "remainder", "remainder_", "rfloordiv", "round", "round_", "rpow", "rsqrt", "rsqrt_", "rsub",
    "rtruediv", "sgn", "sgn_", "short", "sigmoid", "sigmoid_", "sign", "sign_", "signbit", "sin", "sin_", "sinc",
    "sinc_", "sinh", "sinh_", "sqrt", "sqrt_", "square", "square_", "sub", "sub_", "tan", "tan_", "tanh", "tanh_", "to",
    "true_divide", "true_divide_", "trunc", "trunc_", "trunc_divide", "where", "xlogy", "xlogy_", "zero", "zero_",
]
