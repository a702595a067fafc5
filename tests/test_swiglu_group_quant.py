import ml_dtypes
import numpy as np
import pytest
import reference
import torch
from reference import f64
from support import FLOATS, assert_rounds_to, assert_same_bytes, raw

import moefuse.torch as moe

pytestmark = pytest.mark.low_bit

# dst_type, quant_mode, round_scale
BLOCK_FORMATS = [(291, 0, False), (292, 0, False), (292, 0, True), *((code, 1, True) for code in (291, 292, 296, 297))]
block_formats = pytest.mark.parametrize(("dst_type", "mode", "round_scale"), BLOCK_FORMATS)
FORMATS = [*BLOCK_FORMATS, (290, 2, False), (290, 3, False)]
all_formats = pytest.mark.parametrize(("dst_type", "mode", "round_scale"), FORMATS)


def giving(values, dtype=torch.float32):
    """An x whose activation is exact: silu(32) is 32 in float32."""
    up = (torch.as_tensor(values, dtype=torch.float32) / 32).to(dtype)
    return torch.cat([torch.full_like(up, 32), up], -1)


def activation(x):
    return x.chunk(2, -1)[1].float().numpy() * 32


def codes_of(y, dst_type):
    codes = y.view(torch.uint8).numpy()
    return reference.unpack(codes) if dst_type in (296, 297) else codes


def scales_of(y_scale):
    return (y_scale if y_scale.dtype == torch.float32 else y_scale.view(torch.uint8)).numpy().ravel()


def quantise(x, dst_type, mode, round_scale=True, **options):
    if mode == 2:
        options.setdefault("scale", torch.full((len(options.get("group_index", [0])),), 1.5))
    return moe.swiglu_group_quant(x, dst_type=dst_type, quant_mode=mode, round_scale=round_scale, **options)


def around_every_code(dst_type):
    """Each finite value, each midpoint between neighbours, and the floats on either side of both."""
    values = reference.decode(np.arange(16 if dst_type in (296, 297) else 256, dtype=np.uint8), dst_type)
    values = np.unique(values[np.isfinite(values)])
    points = np.concatenate([values, (values[:-1] + values[1:]) / 2])
    nearby = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return nearby[(np.abs(nearby) <= values[-1]) & ((np.abs(nearby) > 1e-30) | (nearby == 0))], values[-1]


@block_formats
def test_every_code_and_every_rounding_boundary(every_width, dst_type, mode, round_scale):
    points, top = around_every_code(dst_type)
    values = np.full((len(points), 128), top, np.float32)  # the largest value makes the scale 1
    values[:, 0] = points
    y, y_scale, _ = quantise(giving(values), dst_type, mode, round_scale)
    codes, scales = reference.quantise_blocks(values, dst_type, mode, round_scale)
    np.testing.assert_array_equal(scales_of(y_scale), scales)
    np.testing.assert_array_equal(codes_of(y, dst_type), codes)
    assert len(np.unique(codes)) == {291: 248, 292: 254, 296: 16, 297: 16}[dst_type]


def test_every_hifloat8_code_and_rounding_boundary(every_width):
    points, _ = around_every_code(290)
    values = np.resize(np.append(points, [np.inf, -np.inf, np.nan, 40960, -1e30]), (13, 128)).astype(np.float32)
    y, y_scale, _ = quantise(giving(values), 290, 2, scale=torch.ones(1))
    np.testing.assert_array_equal(y.numpy(), reference.encode(values, 290))
    assert len(y.unique()) == 256 and y_scale.shape == (0,)


@pytest.mark.parametrize("dst_type", [290, 291, 292, 296, 297])
def test_dequantize_decodes_every_code(every_width, dst_type):
    y = torch.arange(256, dtype=torch.uint8)[None]
    if dst_type == 290:
        values = moe.dequantize(y, torch.ones(1), dst_type=290, quant_mode=3)
    else:
        ones = torch.full((1, 8 if dst_type > 295 else 4, 2), 127, dtype=torch.uint8)
        values = moe.dequantize(y, ones, dst_type=dst_type, quant_mode=1)
    np.testing.assert_array_equal(values.numpy(), reference.decode(codes_of(y, dst_type), dst_type))


def test_dequantize_decodes_every_e8m0_scale(every_width):
    scales = torch.arange(256, dtype=torch.uint8).view(1, 128, 2)
    ones = torch.ones(1, 256 * 32).to(torch.float8_e4m3fn)
    values = moe.dequantize(ones, scales.view(torch.float8_e8m0fnu), dst_type=292, quant_mode=1)
    np.testing.assert_array_equal(
        values[0, ::32], scales.numpy().ravel().view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    )


@block_formats
@pytest.mark.parametrize("dtype", FLOATS)
def test_blocks_of_every_magnitude(every_width, dtype, dst_type, mode, round_scale):
    powers = torch.arange(-28, 13) if dtype == torch.float16 else torch.arange(-135, 125, 3)
    values = torch.randn(len(powers), 2176).double() * 2.0 ** powers.double()[:, None]
    values[0], values[1, :128] = 0, -0.0
    values[-1, 5] = torch.finfo(dtype).max
    x = giving(values, dtype)
    y, y_scale, y_origin = quantise(x, dst_type, mode, round_scale)
    codes, scales = reference.quantise_blocks(activation(x), dst_type, mode, round_scale, dtype)
    np.testing.assert_array_equal(scales_of(y_scale), scales)
    np.testing.assert_array_equal(codes_of(y, dst_type), codes)
    assert y.dtype == {291: torch.float8_e5m2, 292: torch.float8_e4m3fn}.get(dst_type, torch.uint8)
    assert y_scale.dtype == (torch.float8_e8m0fnu if mode else torch.float32)
    assert y_scale.shape == ((len(x), 34, 2) if mode else (len(x), 17))
    assert y_origin.shape == (0,) and y_origin.dtype == dtype


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("clamp_limit", [-1.0, 0.0, 10.0])
def test_y_origin_is_the_weighted_activation(every_width, dtype, clamp_limit):
    x, weight = (torch.randn(3, 5, 512) * 12).to(dtype), torch.rand(15)
    x[0, 0, :4] = torch.tensor([50, -200, 200, -88.5])
    origin = quantise(x, 290, 3, weight=weight, clamp_limit=clamp_limit, output_origin=True)[2]
    assert origin.dtype == dtype
    assert_rounds_to(origin, reference.swiglu(f64(x), clamp_limit) * f64(weight).reshape(3, 5, 1), slack=1e-34)


def test_the_activation_is_good_to_a_few_units_in_the_last_place(every_width):
    gate = torch.linspace(-85, 30, 1 << 17)
    origin = quantise(torch.cat([gate, torch.ones_like(gate)]), 290, 2, output_origin=True)[2]
    np.testing.assert_allclose(f64(origin), reference.activation(f64(gate), 5), rtol=2.0**-22)


@all_formats
@pytest.mark.parametrize("shape", [(256,), (7, 4608), (2, 1, 3, 512)])
def test_dequantize_gives_the_activation_back(every_backend, shape, dst_type, mode, round_scale):
    x = (torch.randn(shape) * 2).bfloat16()
    weight = torch.rand(shape[:-1]) + 0.5
    y, y_scale, _ = quantise(x, dst_type, mode, round_scale, weight=weight, clamp_limit=2.5)
    values = moe.dequantize(y, y_scale, dst_type=dst_type, quant_mode=mode, scale=torch.tensor([1.5]))
    exact = reference.swiglu(f64(x), 2.5) * f64(weight)[..., None]
    # Half a step of the format, and a share of the largest value for what falls below its finest step or is clipped.
    step, floor = {290: (2**-4, 2**-9), 291: (2**-3, 2**-20), 292: (2**-4, 2**-16), 296: (0.26, 2**-4), 297: (0, 0.13)}[
        dst_type
    ]
    assert values.shape == exact.shape
    assert (np.abs(f64(values) - exact) <= step * np.abs(exact) + floor * np.abs(exact).max()).all()


@pytest.mark.parametrize("counts", [None, [2, 0, 3, 1, 0]])
@pytest.mark.parametrize("top", [15.0, 32768.0])
def test_dynamic_hifloat8_scales_each_group(every_width, counts, top):
    x = giving(torch.randn(8, 2304) * torch.tensor([1, 2, 3, 4, 5, 0, 999, 999])[:, None])
    y, y_scale, origin = quantise(x, 290, 3, dst_type_max=top, output_origin=True, group_index=counts)
    values, start = activation(x), 0
    np.testing.assert_array_equal(origin, values)
    for group, count in enumerate(counts or [8]):
        rows, start = slice(start, start + count), start + count
        largest = np.abs(values[rows]).max(initial=np.float32(1e-8))
        assert y_scale[group] == (largest / np.float32(top) if count else 0)
        multiplier = np.float32(top) / largest if counts else 1 / (largest / np.float32(top))
        np.testing.assert_array_equal(y[rows], reference.encode(values[rows] * multiplier, 290))
    assert not y[start:].any()
    back = moe.dequantize(y, y_scale, dst_type=290, quant_mode=3, group_index=counts)
    per_row = np.append(y_scale.numpy().repeat(counts or [8]), [0] * (8 - start)).astype(np.float32)
    np.testing.assert_array_equal(back, reference.decode(y.numpy(), 290) * per_row[:, None])


def test_static_hifloat8_multiplies_by_each_groups_scale(every_backend):
    x, scale = giving(torch.randn(5, 128)), torch.tensor([3.0, 7.0, 0.1])
    y = quantise(x, 290, 2, group_index=[1, 0, 3], scale=scale)[0]
    np.testing.assert_array_equal(y, reference.encode(activation(x) * np.float32([[3], [0.1], [0.1], [0.1], [0]]), 290))


@all_formats
@pytest.mark.parametrize("counts", [[2, 3], [0]])
def test_rows_past_the_last_group_are_zero(every_backend, counts, dst_type, mode, round_scale):
    x, rows = torch.randn(8, 256), sum(counts)
    y, y_scale, _ = quantise(x, dst_type, mode, round_scale, group_index=counts)
    short_y, short_scale, _ = quantise(x[:rows], dst_type, mode, round_scale, group_index=counts)
    assert_same_bytes([y[:rows], y_scale[:rows] if mode < 2 else y_scale], [short_y, short_scale])
    assert not raw(y[rows:]).any() and (mode > 1 or not raw(y_scale[rows:]).any())


@all_formats
def test_zeros_give_zeros_and_a_finite_scale(every_backend, dst_type, mode, round_scale):
    y, y_scale, _ = quantise(torch.zeros(2, 256), dst_type, mode, round_scale)
    assert not raw(y).any() and y_scale.float().isfinite().all()
    if mode == 1:
        assert set(scales_of(y_scale)) == {{291: 98, 292: 105}.get(dst_type, 0)}


@pytest.mark.parametrize(("dst_type", "special"), [(291, [0x7C, 0xFC, 0x7F]), (292, [0x7F, 0xFF, 0x7F])])
@pytest.mark.parametrize("round_scale", [False, True])
def test_block_fp8_keeps_inf_and_nan_to_their_own_elements(every_width, dst_type, special, round_scale):
    values = torch.randn(1, 128)
    values[0, :3] = 0
    clean, clean_scale, _ = quantise(giving(values), dst_type, 0, round_scale)
    values[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    y, y_scale, _ = quantise(giving(values), dst_type, 0, round_scale)
    assert raw(y).tolist() == special + raw(clean)[3:].tolist() and y_scale == clean_scale


@pytest.mark.parametrize("dst_type", [291, 292, 296, 297])
def test_an_mx_block_with_inf_or_nan_has_a_nan_scale(every_width, dst_type):
    values = torch.randn(1, 128)
    values[0, 1], values[0, 70] = torch.inf, torch.nan
    y, y_scale, _ = quantise(giving(values), dst_type, 1)
    assert (scales_of(y_scale) == 255).tolist() == [True, False, True, False]
    back = moe.dequantize(y, y_scale, dst_type=dst_type, quant_mode=1).view(4, 32)
    assert back[::2].isnan().all() and back[1::2].isfinite().all()
    if dst_type > 295:
        assert not codes_of(y, dst_type).reshape(4, 32)[::2].any()


def test_nan_reaches_only_its_own_groups_dynamic_scale(every_backend):
    x = torch.randn(3, 256)
    x[1, 0] = torch.nan
    assert quantise(x, 290, 3, group_index=[2, 1])[1].isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    ("alias", "code"),
    [(23, 291), (24, 292), (torch.float8_e5m2, 291), (torch.float8_e4m3fn, 292), (torch.float4_e2m1fn_x2, 296)],
)
def test_other_names_of_a_dst_type(alias, code):
    x = torch.randn(2, 256)
    assert_same_bytes(quantise(x, alias, 1), quantise(x, code, 1))
