import pytest

from tests.fuzz.products import check, device_for, is_generated, random_case


@pytest.mark.parametrize("first", [0, 6])
def test_random_products_and_attention_agree_with_eager(first, device, executor):
    runs = [check(random_case(seed), device_for(seed), device, executor) for seed in range(first, first + 6)]
    assert any(is_generated(kernel) for kernels in runs for kernel in kernels)
