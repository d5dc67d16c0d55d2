"""The interpreter's arithmetic, where PTX's differs from Python's."""

import pytest

from gpulet.sim.ptx import InvalidPtx, Kernel


def kernel(body):
    return Kernel(f"""
        .version 3.2
        .target sm_30
        .address_size 64
        .visible .entry test(.param .u64 address, .param .u32 given) {{
            .reg .u32 %n; .reg .f32 %x; .reg .u64 %at;
            ld.param.u32 %n, [given];  // A comment; it is no statement.
            ld.param.u64 %at, [address];
            {body};
            st.global.u32 [%at], %n;
        }}""")


def through_a_float(factor):
    return f"cvt.rn.f32.u32 %x, %n; fma.rn.f32 %x, %x, {factor}, 0.0; cvt.rzi.u32.f32 %n, %x"


@pytest.mark.parametrize(
    ("body", "given", "stores"),
    [
        ("mad.lo.u32 %n, %n, 2, 3", 0xFFFF_FFFF, [(8, 1)]),
        ("mul.wide.u32 %at, %n, 4", 0x8000_0000, [(1 << 33, 0x8000_0000)]),
        ("add.u64 %at, %at, 18446744073709551612", 0, [(4, 0)]),
        (through_a_float(1.0), (1 << 24) + 1, [(8, 1 << 24)]),
        (through_a_float(1.0), (1 << 24) + 3, [(8, (1 << 24) + 4)]),
        (through_a_float(0.75), 5, [(8, 3)]),
        (through_a_float(-1.0), 5, [(8, 0)]),
        (through_a_float(4.0), 1 << 31, [(8, 0xFFFF_FFFF)]),
        ("ret", 0, []),
    ],
)
def test_results_wrap_round_and_saturate_as_on_a_gpu(body, given, stores):
    assert kernel(body).run(1, 1, [8, given]) == stores


def test_each_thread_knows_its_place():
    stores = kernel("mad.lo.u32 %n, %ctaid.x, 10, %tid.x").run(2, 3, [8, 0])
    assert [value for _, value in stores] == [0, 1, 2, 10, 11, 12]


@pytest.mark.parametrize(
    "body",
    [
        "bra elsewhere",
        "mov.u32 %n, %undeclared",
        "mov.u32 %n, %at",
        "mov.u32 1, %n",
        "xor.b32 %n, %n",
        "ld.param.u32 %n, [address]",
        "st.global.u32 [%n], %n",
    ],
)
def test_what_it_cannot_run_is_refused(body):
    with pytest.raises(InvalidPtx):
        kernel(body)
