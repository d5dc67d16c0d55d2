"""The kernel that validation runs, and what it must compute."""

import array

NAME = b"check"
# More blocks than any GPU has multiprocessors.
BLOCKS, THREADS = 256, 32
WORDS = BLOCKS * THREADS
MULTIPLIER = 2654435761

# A driver compiles any older PTX for any newer GPU, so this names Kepler's.
PTX = f"""
.version 3.2
.target sm_30
.address_size 64

.visible .entry check(.param .u64 words, .param .u32 seed)
{{
    .reg .u32 %block, %width, %thread, %i, %seed, %mixed, %line;
    .reg .f32 %real;
    .reg .u64 %words, %offset;

    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %i, %block, %width, %thread;

    ld.param.u32 %seed, [seed];
    mad.lo.u32 %mixed, %i, {MULTIPLIER}, %seed;

    cvt.rn.f32.u32 %real, %i;
    fma.rn.f32 %real, %real, 3.0, 1.0;
    cvt.rzi.u32.f32 %line, %real;
    xor.b32 %mixed, %mixed, %line;

    ld.param.u64 %words, [words];
    cvta.to.global.u64 %words, %words;
    mul.wide.u32 %offset, %i, 4;
    add.u64 %words, %words, %offset;
    st.global.u32 [%words], %mixed;
    ret;
}}
""".encode()


def expected(seed: int) -> "array.array[int]":
    """Each of the floats is a whole number below 2**24, so no rounding can differ."""
    words = (((i * MULTIPLIER + seed) & 0xFFFF_FFFF) ^ (3 * i + 1) for i in range(WORDS))
    return array.array("I", words)
